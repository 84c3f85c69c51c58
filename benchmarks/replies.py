"""Replies up to a JSON verdict: `python -m benchmarks.replies sst5-dev.tsv`.

All tools decode the same prompts greedily, in float32 with the same threads, and loading is not
timed. yeasayer's time is that of a `Judge` without a cache. The peers are told each reply's length,
so they stop at the verdict's first token and never search for it. The time of `collect` is also
printed: it includes loading, the preflight, and a second reply with the reasoning skipped.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
import numpy as np
import polars as pl
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
)

import yeasayer
from benchmarks.llama_server import FLOAT32_OPTIONS, export_gguf, start_llama_server
from benchmarks.timing import time_call

PROMPT = """You grade film reviews against this rubric.
- A review is positive if it praises the story, the acting or the direction overall.
- A review is negative if its complaints outweigh its praise, or if its praise is sarcastic.
- Judge the reviewer's opinion, and not the subject of the film.

Review: {review}

Reply in JSON:
```json
{"summary": "...", "explanation": "...", "verdict": "positive" or "negative"}
```"""
MAX_NEW_TOKENS = 96
TARGET_SPEEDUP = 2
# Rounding can break a near tie between two tokens, after which the replies differ.
MIN_IDENTICAL_FRACTION = 0.95
PEERS = ("generate", "continuous-batching", "llama-server")


def load_reviews(path, trial_count):
    """Return `trial_count` random reviews of SST-5, without the neutral level."""
    table = pl.read_csv(
        path, separator="\t", has_header=False, quote_char=None, new_columns=["level", "review"]
    )
    level = pl.col("level").str.tail(1).cast(int)
    return table.filter(level != 3).select("review", label=level > 3).sample(trial_count, seed=0)


def time_yeasayer(model_name, reviews, task):
    """Return the seconds of `Judge` and of `collect`, and the collection."""
    options = {"states": False, "controls": False, "repairs": "margins", "progress": False}
    collect = partial(yeasayer.collect, max_new_tokens=MAX_NEW_TOKENS, device="cpu", **options)
    collect_seconds, collection = time_call(collect, model_name, task)
    result = yeasayer.analyze(collection, progress=False)
    judge = yeasayer.Judge(result, repair="none", store=False, device="cpu")
    judge("A first call loads the model.")
    judge_seconds, verdicts = time_call(judge.judge_table, reviews.select("review"))
    margins = verdicts["margin"].drop_nulls().to_numpy()
    np.testing.assert_allclose(margins, collection.outputs.margins, atol=1e-3)
    return judge_seconds, collect_seconds, collection


def run_generate(model, tokenizer, batch_size, prompts, lengths):
    """Run `generate` on left-padded batches of similar reply lengths."""
    order, replies = sorted(range(len(prompts)), key=lengths.__getitem__), {}
    for start in range(0, len(order), batch_size):
        rows = order[start : start + batch_size]
        batch = tokenizer.pad(
            {"input_ids": [prompts[row] for row in rows]}, padding_side="left", return_tensors="pt"
        )
        output_ids = model.generate(**batch, max_new_tokens=lengths[rows[-1]], do_sample=False)
        for row, ids in zip(rows, output_ids[:, batch.input_ids.shape[1] :], strict=True):
            replies[row] = ids[: lengths[row]].tolist()
    return [replies[row] for row in range(len(prompts))]


def run_continuous_batching(model, batch_size, prompts, lengths):
    """Run transformers' continuous batching, with pages small enough to share the rubric."""
    generation_config = GenerationConfig(do_sample=False, eos_token_id=model.config.eos_token_id)
    batching_config = ContinuousBatchingConfig(
        page_size=16, num_blocks=2048, max_batch_tokens=256, max_requests_per_batch=batch_size
    )
    with model.continuous_batching_context_manager(
        generation_config=generation_config, continuous_batching_config=batching_config
    ) as manager:
        request_ids = [
            manager.add_request(prompt, max_new_tokens=length)
            for prompt, length in zip(prompts, lengths, strict=True)
        ]
        results = [manager.get_result(timeout=600) for _ in prompts]
    replies = {result.request_id: result.generated_tokens for result in results}
    return [replies[request_id] for request_id in request_ids]


def run_llama_server(url, slot_count, prompts, lengths):
    def request_reply(prompt, length):
        body = {"prompt": prompt, "n_predict": length, "temperature": 0, "return_tokens": True}
        response = client.post("/completion", json=body | {"samplers": ["temperature"]})
        return response.raise_for_status().json()["tokens"]

    with (
        httpx2.Client(base_url=url, trust_env=False, timeout=600) as client,
        ThreadPoolExecutor(slot_count) as executor,
    ):
        return [*executor.map(request_reply, prompts, lengths)]


def time_peer(peer, options, model, tokenizer, prompts, lengths):
    """Return the seconds that `peer` takes, and the token ids of its replies."""
    if peer == "generate":
        return time_call(run_generate, model, tokenizer, options.batch_size, prompts, lengths)
    if peer == "continuous-batching":
        return time_call(run_continuous_batching, model, options.batch_size, prompts, lengths)
    context_size = options.slots * (max(map(len, prompts)) + MAX_NEW_TOKENS + 1)
    server_options = (
        f"{FLOAT32_OPTIONS} --threads {torch.get_num_threads()} --parallel {options.slots} "
        f"--ctx-size {context_size} {options.llama_options}"
    )
    with TemporaryDirectory() as directory:
        export_gguf(options.model, gguf_path := Path(directory, "model.gguf"))
        with start_llama_server(gguf_path, server_options) as url:
            return time_call(run_llama_server, url, options.slots, prompts, lengths)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reviews", type=Path, help="SST-5, as a label and a sentence on each line")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--batch-size", type=int, default=32, help="for transformers")
    parser.add_argument("--slots", type=int, default=64, help="for llama-server")
    parser.add_argument("--llama-options", default="", help="more options for llama-server")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    reviews = load_reviews(options.reviews, options.trials)
    task = yeasayer.load_task(
        reviews, prompt=PROMPT, answers="positive,negative", verdict_field="verdict"
    )

    seconds, collect_seconds, collection = time_yeasayer(options.model, reviews, task)
    rows = collection.outputs.table.select("text", pl.col("verdict_tokens") + 1).rows()
    replies = {trial.id: row for trial, row in zip(collection.task.trials, rows, strict=True)}
    lengths = [replies.get(trial.id, ("", MAX_NEW_TOKENS))[1] for trial in task.trials]
    chats = [[{"role": "user", "content": task.prompt.render(t.fields)}] for t in task.trials]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    print(
        f"Judge: {seconds:.1f} s (collect: {collect_seconds:.1f} s) for {len(prompts)} replies, "
        f"with a mean of {sum(lengths) / len(lengths):.0f} tokens; {len(replies)} have a verdict",
        flush=True,
    )
    passed = True
    for peer in options.peers:
        peer_seconds, reply_ids = time_peer(peer, options, model, tokenizer, prompts, lengths)
        identical_count = sum(
            len(ids) == length and replies[trial.id][0].startswith(tokenizer.decode(ids))
            for trial, ids, length in zip(task.trials, reply_ids, lengths, strict=True)
            if trial.id in replies
        )
        print(
            f"{peer}: {peer_seconds:.1f} s; we are {peer_seconds / seconds:.2f} times as fast "
            f"(target {TARGET_SPEEDUP}); {identical_count} of {len(replies)} replies are identical",
            flush=True,
        )
        passed &= peer_seconds / seconds >= TARGET_SPEEDUP
        passed &= identical_count >= MIN_IDENTICAL_FRACTION * len(replies)
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
