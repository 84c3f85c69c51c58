"""Inference on CUDA, against batched transformers: `python -m benchmarks.gpu`.

The models have Qwen3's shapes and random weights, in bfloat16. Both tools tokenize the prompts, and
copy margins and every layer's last-input state to host memory. yeasayer's time is that of `collect`
with the loaded model and no controls. Each model is then saved, and its backend is timed in each
precision that `--dtype` offers, without loading. `--device cpu --shapes tiny` tests this script.
"""

import argparse
import gc
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

import yeasayer
from benchmarks.timing import measure_median_times, time_call
from yeasayer.backends.factory import create_backend
from yeasayer.backends.formats import build_chat_messages
from yeasayer.core.collection import InferenceSettings
from yeasayer.core.configs import ModelConfig

# layers, hidden size, MLP size, attention heads
SHAPES = {"0.6B": (28, 1024, 3072, 16), "8B": (36, 4096, 12288, 32), "tiny": (2, 64, 128, 8)}
TARGET_SPEEDUP = 2
TARGET_MATMUL_FRACTION = 0.6


def make_random_model(device, layer_count, hidden_size, intermediate_size, head_count):
    config = Qwen3Config(
        num_hidden_layers=layer_count,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_attention_heads=head_count,
        num_key_value_heads=8,
        head_dim=min(128, hidden_size // 4),
    )
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@torch.inference_mode()
def run_transformers(model, tokenizer, requests, answer_tokens, batch_size):
    """Return margins from length-sorted, right-padded batches, with logits only at the end."""
    chats = [build_chat_messages(request) for request in requests]
    ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    order, margins, states = np.argsort([len(row) for row in ids]), [], []
    readout = torch.sub(*model.lm_head.weight[answer_tokens].float())
    for start in range(0, len(ids), batch_size):
        rows = [torch.tensor(ids[row]) for row in order[start : start + batch_size]]
        batch = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
        last_positions = (
            torch.arange(len(rows)).to(model.device),
            torch.tensor([len(row) - 1 for row in rows]).to(model.device),
        )
        layer_outputs = model.model(batch, output_hidden_states=True, use_cache=False).hidden_states
        last_states = torch.stack([layer[last_positions] for layer in layer_outputs], dim=1).float()
        margins.append(last_states[:, -1] @ readout)
        states.append(last_states.cpu())
    return torch.cat(margins).cpu().numpy()[np.argsort(order)]


def run_collect(model, tokenizer, task):
    options = {"max_new_tokens": 0, "controls": False, "repairs": "margins", "progress": False}
    return yeasayer.collect((model, tokenizer), task, **options)


@torch.inference_mode()
def measure_matmul_rate(model):
    """Return the FLOP/s of the model's up projection, on batches of 8,192 random tokens."""
    weight = model.model.layers[0].mlp.up_proj.weight
    inputs, product_count = weight.new_empty(8192, weight.shape[1]).normal_(), 100

    def run_products():
        for _ in range(product_count):
            product = inputs @ weight.T
        product[0, 0].item()  # Reading a value synchronizes the device.

    [(seconds, _)] = measure_median_times([run_products], 5)
    return product_count * 2 * len(inputs) * weight.numel() / seconds


def count_flops(model, tokenizer, requests):
    """Return the FLOPs of the decoder's linear layers for the distinct prefixes of `requests`."""
    prepared_requests = create_backend((model, tokenizer)).prepare_requests(requests)
    layers = model.model.layers
    weight_count = sum(weight.numel() for weight in layers.parameters() if weight.ndim == 2)
    # The last MLP runs only at each prompt's last token.
    weight_count -= sum(weight.numel() for weight in layers[-1].mlp.parameters())
    return 2 * weight_count * sum(prepared.token_count for prepared in prepared_requests)


def compare_with_transformers(name, model, tokenizer, task_name, trial_count):
    """Print the times on one task, and return whether they meet their targets."""
    task = yeasayer.load_task(task_name, answers="Yes,No", exact_answers=True, limit=trial_count)
    requests = InferenceSettings(source={}).build_requests(task, states=True)
    answer_tokens = tokenizer.convert_tokens_to_ids(["Yes", "No"])
    run_baseline = partial(run_transformers, model, tokenizer, requests, answer_tokens)
    run_baseline(64)
    batch_size = min((32, 64, 128, 256), key=lambda size: time_call(run_baseline, size)[0])

    run_collect(model, tokenizer, task)
    (seconds, collection), (baseline_seconds, baseline_margins) = measure_median_times(
        [partial(run_collect, model, tokenizer, task), partial(run_baseline, batch_size)], 3
    )
    analysis_seconds, _ = time_call(partial(yeasayer.analyze, collection, progress=False))
    unbatched_margins = run_transformers(model, tokenizer, requests[:50], answer_tokens, 1)
    error, baseline_error = (
        np.abs(margins[:50] - unbatched_margins).mean()
        for margins in (collection.outputs.margins, baseline_margins)
    )
    speedup, matmul_rate = baseline_seconds / seconds, measure_matmul_rate(model)
    matmul_fraction = count_flops(model, tokenizer, requests) / seconds / matmul_rate
    print(
        f"{name} {task_name}: {seconds:.2f} s against {baseline_seconds:.2f} s at batch "
        f"{batch_size}, {speedup:.2f} times as fast; {matmul_fraction:.0%} of the matmul rate of "
        f"{matmul_rate / 1e12:.0f} TFLOP/s; analysis {analysis_seconds:.2f} s. Mean distance from "
        f"unbatched margins: yeasayer {error:.3f}, batched transformers {baseline_error:.3f}.",
        flush=True,
    )
    return task_name != "logic" or (
        speedup >= TARGET_SPEEDUP and (name != "8B" or matmul_fraction >= TARGET_MATMUL_FRACTION)
    )


def run_backend(backend, requests):
    return [*backend.run_requests(backend.prepare_requests(requests))]


def compare_precisions(name, model_directory, options):
    task = yeasayer.load_task("logic", limit=options.trials)
    requests = InferenceSettings(source={}).build_requests(task, states=True)
    for dtype in options.dtypes:
        gc.collect()
        backend = create_backend(model_directory, ModelConfig(device=options.device, dtype=dtype))
        run_backend(backend, requests[:64])
        seconds, _ = time_call(run_backend, backend, requests)
        print(f"{name} logic in {dtype}: {seconds:.2f} s", flush=True)
        del backend


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["0.6B", "8B"])
    parser.add_argument("--tasks", nargs="+", default=["logic", "facts"])
    parser.add_argument("--dtypes", nargs="*", default=["bfloat16", "float16-mixed", "float32"])
    parser.add_argument("--trials", type=int, help="the maximum number of trials of each task")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    print(options.device if options.device == "cpu" else torch.cuda.get_device_name(options.device))
    passed = True
    for name in options.shapes:
        model = make_random_model(options.device, *SHAPES[name])
        for task_name in options.tasks:
            passed &= compare_with_transformers(name, model, tokenizer, task_name, options.trials)
        with TemporaryDirectory() as model_directory:
            if options.dtypes:
                model.save_pretrained(model_directory)
                tokenizer.save_pretrained(model_directory)
            del model
            compare_precisions(name, model_directory, options)
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
