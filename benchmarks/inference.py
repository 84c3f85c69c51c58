"""`yeasayer.collect` against anyjev: `python -m benchmarks.inference DATA`.

Both get the same loaded model, prompts, precision and threads. anyjev uses its fastest batch size
on a sample. The rows are the last ones of each file, in its order.
"""

import argparse
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from anyjev.backends.hf import HFBackend

import yeasayer
from benchmarks import peers
from benchmarks.timing import measure_median_times, time_call
from yeasayer.kernels.onednn import compute_linear, pack_weight


class Workload(NamedTuple):
    source: str
    trial_count: int
    states: bool
    target: float
    repeat_count: int = 3


WORKLOADS = {
    "cities-64": Workload("cities.csv", 64, True, 4.5),
    "cities-1000": Workload("cities.csv", 1000, True, 5.5, repeat_count=1),
    "cities-margins": Workload("cities.csv", 128, False, 1.8),
    "logic": Workload("logic", 32, True, 2, repeat_count=1),
    "boolq": Workload("boolq-dev.jsonl", 24, True, 1.15, repeat_count=1),
}


def collect_outputs(model, states, task):
    return yeasayer.collect(
        model, task, max_new_tokens=0, controls=False, states=states, progress=False
    )


def compute_max_difference(collection, margins, states):
    """Return the largest difference in a margin, or in a state relative to its largest value."""
    errors = [np.abs(collection.outputs.margins - margins).max()]
    if states is not None:
        layers = collection.outputs.states["last_input"]
        for layer, expected in enumerate(states.swapaxes(0, 1)):
            scale = np.maximum(np.abs(expected).max(axis=-1, keepdims=True), 1)
            errors.append((np.abs(layers.get_layer(layer) - expected) / scale).max())
    return max(errors)


def measure_matmul_rate():
    """Return the FLOP/s of a large matrix product, with the faster of two kernels."""
    inputs, weight = torch.randn(2048, 960), torch.randn(2560, 960)
    kernels = (
        partial(torch.mm, inputs, weight.T),
        partial(compute_linear, pack_weight(weight, len(inputs)), None, inputs),
    )
    seconds = min(np.median([time_call(kernel)[0] for _ in range(20)]) for kernel in kernels)
    return 2 * len(inputs) * weight.numel() / seconds


def count_distinct_tokens(prompts, tokenizer):
    """Return the number of nodes in the prefix tree of `prompts`."""
    rows = tokenizer(prompts, add_special_tokens=False)["input_ids"]
    return len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})


def run_workload(name, backend, data_directory):
    source, trial_count, states, target, repeat_count = WORKLOADS[name]
    task = yeasayer.load_task(data_directory / source if "." in source else source)
    run_yeasayer = partial(collect_outputs, (backend.model, backend.tokenizer), states)
    warm_up = run_yeasayer(replace(task, trials=task.trials[:20]))
    task = replace(task, trials=task.trials[-trial_count:])
    prompts = peers.render_prompts(task, backend.tokenizer)
    run_anyjev = peers.run_anyjev_hidden_states if states else peers.run_anyjev_score_shared
    answer_ids = peers.get_answer_ids(warm_up.setup.source)
    settings = {size: partial(run_anyjev, backend, answer_ids, size) for size in (1, 4, 16)}
    sample_size = np.searchsorted(np.cumsum([*map(len, prompts)]), 3500) + 1
    batch_size = peers.select_fastest_setting(settings, prompts[:sample_size])
    (seconds, collection), (peer_seconds, peer_outputs) = measure_median_times(
        [partial(run_yeasayer, task), partial(settings[batch_size], prompts)], repeat_count
    )
    error = compute_max_difference(collection, *peer_outputs)
    weights = backend.backbone.layers.parameters()
    flop_count = 2 * sum(weight.numel() for weight in weights if weight.ndim == 2)
    flop_rate = flop_count * count_distinct_tokens(prompts, backend.tokenizer) / seconds
    print(
        f"{name}: {seconds:.1f} s against {peer_seconds:.1f} s in batches of {batch_size}, "
        f"{peer_seconds / seconds:.2f} times as fast (target {target}). Largest difference "
        f"{error:.1e}. {flop_rate / 1e9:.0f} GFLOP/s, {flop_rate / measure_matmul_rate():.0%} of "
        "the matmul rate.",
        flush=True,
    )
    return error < peers.AGREEMENT_TOLERANCE and peer_seconds / seconds >= target


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.inference", description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with cities.csv and boolq-dev.jsonl")
    parser.add_argument("--model", default=peers.MODEL)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    backend = HFBackend(options.model, device="cpu", dtype="float32")
    passed = [run_workload(name, backend, options.data) for name in options.only]
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
