"""Peak memory of inference and of large analyses: `python -m benchmarks.memory`."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import inputs
from benchmarks.timing import measure_command

_COLLECT = "import sys, yeasayer; yeasayer.collect(sys.argv[1], sys.argv[2], out=sys.argv[3])"
MODEL, PARAMETER_COUNT = "HuggingFaceTB/SmolLM2-360M-Instruct", 361_821_120


def measure_inference(root):
    weight_megabytes = 4 * PARAMETER_COUNT / 1e6
    for trial_count in (400, 4000):
        data_path = inputs.write_claims(root / f"{trial_count}.csv", trial_count)
        seconds, peak_megabytes = measure_command(
            MODEL, data_path, root / f"{trial_count}", program=("-c", _COLLECT)
        )
        yield (
            f"inference on {trial_count:,} trials, excluding weights",
            seconds,
            peak_megabytes - weight_megabytes,
            1500,
        )


def measure_state_analysis(root, trial_count=12_000, layer_count=33, hidden_size=960):
    """Analyze synthetic states, written in blocks to keep this process's peak RSS small."""
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(layer_count, hidden_size)) * np.linspace(0, 0.1, layer_count)[:, None]
    header = {
        "descr": "<f4",
        "fortran_order": False,
        "shape": (trial_count, layer_count, hidden_size),
    }
    with (root / "states.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for _ in range(trial_count // 100):
            block = rng.standard_normal((100, layer_count, hidden_size), dtype=np.float32)
            block[1::2] += signal
            block.tofile(file)
    table = inputs.write_margins(root / "trials.csv", trial_count, trial_count // 4)
    cost = measure_command("analyze", table, "--states", file.name, "--out", root / "states")
    yield f"analyzing {trial_count:,} x {layer_count} x {hidden_size}", *cost, 2000


def measure_margin_analysis(root):
    table = inputs.write_margins(root / "margins.csv", 1_000_000, 10_000)
    cost = measure_command("analyze", table, "--out", root / "margins")
    yield "analyzing a million margins in 10,000 groups", *cost, 2000


def main():
    benchmarks = {
        "inference": measure_inference,
        "states": measure_state_analysis,
        "margins": measure_margin_analysis,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    passed = True
    for name in parser.parse_args().only:
        with TemporaryDirectory() as root:
            for description, seconds, peak_megabytes, limit in benchmarks[name](Path(root)):
                print(
                    f"{description}: {peak_megabytes:,.0f} MB (limit {limit:,}), {seconds:.0f} s",
                    flush=True,
                )
                passed &= peak_megabytes < limit
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
