"""`yeasayer.collect` on current architectures: `python -m benchmarks.architectures CITIES_CSV`.

The models have random weights and SmolLM2's tokenizer. They keep the depth, the layer pattern and
the head sizes of Qwen3.5-0.8B and Gemma 4 E2B, with every other width scaled down. The baseline is
transformers on prompts sorted by length, at its fastest batch size on a sample. It computes only
the last token's logits, whereas yeasayer also returns every layer's hidden state.
"""

import argparse
import logging
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma4TextConfig, Qwen3_5TextConfig

import yeasayer
from benchmarks import peers
from benchmarks.timing import measure_median_times

TARGET_RATIO = 3
BATCH_SIZES = (4, 8, 24)
CONFIGS = {
    "qwen3.5": partial(
        Qwen3_5TextConfig,
        num_hidden_layers=24,
        hidden_size=384,
        intermediate_size=1344,
        num_attention_heads=3,
        num_key_value_heads=1,
        linear_num_key_heads=6,
        linear_num_value_heads=6,
        tie_word_embeddings=True,
    ),
    "gemma4": partial(
        Gemma4TextConfig,
        num_hidden_layers=35,
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        hidden_size=320,
        intermediate_size=1280,
        num_attention_heads=2,
        num_key_value_heads=1,
        hidden_size_per_layer_input=48,
        final_logit_softcapping=30.0,
    ),
}


def build_model(name, vocabulary_size):
    torch.manual_seed(0)
    config = CONFIGS[name](vocab_size=vocabulary_size)
    if name == "gemma4":
        config.vocab_size_per_layer_input = vocabulary_size
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    if name == "gemma4":
        # Gemma 4 learns its attention scale in this norm. At 1, rounding errors grow chaotically.
        for layer in model.model.layers:
            weight = layer.self_attn.q_norm.weight
            torch.nn.init.constant_(weight, len(weight) ** -0.5)
    return model


@torch.inference_mode()
def run_transformers(model, tokenizer, answer_ids, batch_size, prompts):
    """Return the margin of each of `prompts`."""
    rows = tokenizer(prompts, add_special_tokens=False)["input_ids"]
    margins, columns = np.empty(len(rows)), np.concatenate(answer_ids)
    for indices in batched(np.argsort([*map(len, rows)]), batch_size, strict=False):
        batch = {"input_ids": [rows[index] for index in indices]}
        inputs = tokenizer.pad(batch, padding_side="left", return_tensors="pt")
        logits = model(**inputs, logits_to_keep=1, use_cache=False).logits[:, -1]
        margins[[*indices]] = peers.compute_margins(logits[:, columns], answer_ids)
    return margins


def run_workload(name, tokenizer, task, trial_count, repeat_count):
    model = build_model(name, len(tokenizer))
    run_yeasayer = partial(
        yeasayer.collect, (model, tokenizer), max_new_tokens=0, controls=False, progress=False
    )
    warm_up = run_yeasayer(replace(task, trials=task.trials[:20]))
    task = replace(task, trials=task.trials[-trial_count:])
    prompts = peers.render_prompts(task, tokenizer)
    run_peer = partial(
        run_transformers, model, tokenizer, peers.get_answer_ids(warm_up.setup.source)
    )
    settings = {size: partial(run_peer, size) for size in BATCH_SIZES}
    batch_size = peers.select_fastest_setting(settings, prompts[: max(BATCH_SIZES)])
    (seconds, collection), (peer_seconds, peer_margins) = measure_median_times(
        [partial(run_yeasayer, task), partial(settings[batch_size], prompts)], repeat_count
    )
    error = np.abs(collection.outputs.margins - peer_margins).max()
    print(
        f"{name} ({model.num_parameters(exclude_embeddings=True) / 1e6:.0f}M parameters without "
        f"embeddings, {len(prompts)} trials): {seconds:.2f} s against {peer_seconds:.2f} s in "
        f"batches of {batch_size}, {peer_seconds / seconds:.2f} times as fast (target "
        f"{TARGET_RATIO}). Largest difference {error:.1e}, in margins with SD "
        f"{peer_margins.std():.1e}.",
        flush=True,
    )
    return error < peers.AGREEMENT_TOLERANCE and peer_seconds / seconds >= TARGET_RATIO


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("cities", type=Path, help="the path of cities.csv")
    parser.add_argument("--only", nargs="+", choices=CONFIGS, default=CONFIGS)
    parser.add_argument("--trials", type=int, default=96, help="the number of last rows to time")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    tokenizer, task = AutoTokenizer.from_pretrained(peers.MODEL), yeasayer.load_task(options.cities)
    passed = [
        run_workload(name, tokenizer, task, options.trials, options.repeats)
        for name in options.only
    ]
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
