"""The effect of each dtype on an audit, and which dtype the CUDA default selects.

On a CPU, float16 products are emulated by rounding their inputs and outputs.

    python -m benchmarks.precision [--model NAME] [--out DIRECTORY]
"""

import argparse
import gc
import sys
from pathlib import Path

import yeasayer
from yeasayer.backends.factory import create_backend
from yeasayer.backends.huggingface import devices
from yeasayer.core.collection import InferenceSettings
from yeasayer.core.configs import ModelConfig
from yeasayer.core.outputs import Backend
from yeasayer.core.precision import PRECISION_CHECK
from yeasayer.inference.precision import select_precision
from yeasayer.storage.run_context import RunContext
from yeasayer.storage.run_directory import RunDirectory

# For each task: its options, the rung that is compared, and the largest allowed change in AUC.
TASKS = {"facts": ({}, "margin", 0.003), "maze-easy": ({"limit": 600}, "probe", 0.02)}


def format_check(check):
    verdict = "accepted" if check["accurate"] else "rejected"
    margin_error, state_error = check["margin_error"], check["state_error"]
    return f"margin error {margin_error:.4f}, state error {state_error:.4f}, {verdict}"


def run_audit(model, task, dtype, output_directory):
    gc.collect()
    options = {"controls": False, "repairs": "margins", "dtype": dtype, "out": output_directory}
    result = yeasayer.audit(model, task, **TASKS[task][0], **options)
    source, ladder = result.provenance.source, result.ladder
    check = source.get(PRECISION_CHECK)
    print(
        f"{task}, --dtype {dtype}: ran in {source['precision']}; "
        f"margin AUC {ladder.margin.auc.value:.4f}, probe AUC {ladder.probe.auc.value:.4f}"
        + (f"; {check['precision']}: {format_check(check)}" if check else ""),
        flush=True,
    )
    return getattr(ladder, TASKS[task][1]).auc.value


def check_bfloat16(model, task, output_directory):
    gc.collect()
    loaded_task = yeasayer.load_task(task, **TASKS[task][0])
    requests = InferenceSettings(source={}).build_requests(loaded_task, states=True)
    backend: Backend = create_backend(model, ModelConfig(dtype="bfloat16"))
    select_precision(backend, [requests], RunContext(RunDirectory(output_directory)))
    check = backend.get_metadata(requests[0])[PRECISION_CHECK]
    print(f"{task}, bfloat16: {format_check(check)}", flush=True)
    return check["accurate"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("runs/precision"))
    arguments = parser.parse_args()
    devices.FLOAT16_DEVICE_TYPES = ("cuda", "cpu")
    passed = True
    for task, (_, _, tolerance) in TASKS.items():
        output_directory = arguments.out / task
        reference, default = (
            run_audit(arguments.model, task, dtype, output_directory)
            for dtype in ("float32", "auto")
        )
        passed &= abs(default - reference) <= tolerance
        passed &= not check_bfloat16(arguments.model, task, output_directory)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
