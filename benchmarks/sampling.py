"""Sampling answers, against transformers' `generate`: `python -m benchmarks.sampling`.

Both tools get the same model, prompts, precision, threads, temperature, token limit and stop at
a line break, and loading is not timed. yeasayer's time includes tokenizing and storing outputs.
`generate` runs once at each batch size, and its fastest run counts.
"""

import argparse
from dataclasses import replace
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.timing import measure_median_times, time_call
from yeasayer.backends.factory import create_backend
from yeasayer.backends.huggingface.backend import HuggingFaceBackend
from yeasayer.commands.qa.inference import build_generation_request, build_question_requests
from yeasayer.commands.qa.questions import load_questions
from yeasayer.core.configs import ModelConfig
from yeasayer.core.options import DEFAULT_NEW_TOKENS
from yeasayer.core.outputs import LIKELIHOOD
from yeasayer.core.progress import Progress
from yeasayer.inference.plan import run_cached_inference
from yeasayer.storage.run_directory import RunDirectory

TARGET_SPEEDUP = 2


def run_yeasayer(backend: HuggingFaceBackend, prompts, sample_count):
    """Return the mean reply length in tokens, which shows that both tools did comparable work."""
    requests = [
        build_generation_request(prompt, index + 1, DEFAULT_NEW_TOKENS)
        for prompt in prompts
        for index in range(sample_count)
    ]
    outputs = run_cached_inference(backend, RunDirectory(), requests, Progress())
    return outputs.arrays[LIKELIHOOD].get_layer(0)[:, 2].mean()


def run_transformers(model, tokenizer, stop_tokens, texts, sample_count, batch_size):
    lengths = []
    for start in range(0, len(texts), batch_size):
        inputs = tokenizer(
            texts[start : start + batch_size],
            add_special_tokens=False,
            padding=True,
            return_tensors="pt",
        )
        replies = model.generate(
            **inputs,
            do_sample=True,
            temperature=1.0,
            top_k=0,
            top_p=1.0,
            repetition_penalty=1.0,
            num_return_sequences=sample_count,
            max_new_tokens=DEFAULT_NEW_TOKENS,
            eos_token_id=stop_tokens,
            pad_token_id=stop_tokens[0],
        )[:, inputs["input_ids"].shape[1] :]
        lengths += (~torch.isin(replies, torch.tensor(stop_tokens))).sum(dim=1).tolist()
    return sum(lengths) / len(lengths)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--questions", type=int, default=6)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 3, 6], help="questions")
    parser.add_argument("--no-examples", action="store_true", help="leaves less prompt to share")
    options = parser.parse_args()
    torch.manual_seed(0)
    all_prompts = build_question_requests(load_questions("questions"))
    prompts = all_prompts[:: len(all_prompts) // options.questions][: options.questions]
    if options.no_examples:
        prompts = [replace(prompt, examples=()) for prompt in prompts]

    backend: HuggingFaceBackend = create_backend(
        options.model, ModelConfig(device="cpu", dtype="float32")
    )
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    token_texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    stop_tokens = [
        *backend.checkpoint.stop_tokens,
        *(index for index, token_text in enumerate(token_texts) if "\n" in token_text),
    ]
    texts = [backend.get_metadata(prompt)["example_input"] for prompt in prompts]
    generate = partial(run_transformers, model, tokenizer, stop_tokens)
    run_yeasayer(backend, prompts[:1], 1)
    generate(texts[:1], 1, 1)

    [(seconds, mean_length)] = measure_median_times(
        [partial(run_yeasayer, backend, prompts, options.samples)], 3
    )
    print(f"{len(prompts)} questions, {options.samples} samples, {torch.get_num_threads()} threads")
    print(f"yeasayer: {seconds:.1f} s, {mean_length:.1f} tokens a reply", flush=True)
    baseline_times = []
    for batch_size in options.batch_sizes:
        baseline_seconds, mean_length = time_call(generate, texts, options.samples, batch_size)
        print(
            f"generate, {batch_size} at a time: {baseline_seconds:.1f} s, "
            f"{mean_length:.1f} tokens a reply",
            flush=True,
        )
        baseline_times.append(baseline_seconds)
    print(f"we are {min(baseline_times) / seconds:.2f} times as fast (target {TARGET_SPEEDUP})")
    raise SystemExit(min(baseline_times) / seconds < TARGET_SPEEDUP)


if __name__ == "__main__":
    main()
