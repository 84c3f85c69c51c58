"""Nested probes on CUDA against this machine's cores: `python -m benchmarks.probes_cuda`.

Each fit includes the profile of all locations, as in an audit. The default has the 74 locations of
a model with 36 layers. The CPU fits a sample of the locations, whose scores are compared.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from joblib import cpu_count

from benchmarks.probes import AGREEMENT_TOLERANCE
from benchmarks.timing import time_call
from tests.support.synthetic_states import make_correlated_states
from yeasayer.probes.device import use_device
from yeasayer.probes.logistic import limit_blas_threads
from yeasayer.probes.nested import fit_nested_probe
from yeasayer.stats.folds import Folds

SHAPES = ((1000, 74, 4096), (2000, 74, 4096))


def compare_devices(shape, class_count, cpu_stride):
    """Print the times on each device, and return whether their scores agree."""
    trial_count, location_count, dimension_count = shape
    classes, groups = np.arange(trial_count) % class_count, np.arange(trial_count) // class_count
    labels, folds = classes == 0 if class_count == 2 else classes, Folds.from_groups(groups, seed=0)
    make_states = partial(make_correlated_states, classes, groups, dimension_count)
    # As in a real model, early layers have no signal and the second half is nearly separable.
    separations = np.interp(np.arange(location_count) / location_count, [0.15, 0.5], [0, 5])
    with limit_blas_threads(), ThreadPoolExecutor(cpu_count()) as pool:
        layers = pool.map(make_states, separations, range(location_count))
        loaders = [partial(np.asarray, states) for states in layers]

    def time_fit(device, stride):
        with use_device(device):
            fit_probe = partial(fit_nested_probe, profile=True)
            return time_call(fit_probe, loaders[::stride], labels, folds)

    torch.cuda.reset_peak_memory_stats()
    first_seconds, _ = time_fit("cuda", 1)
    seconds, result = time_fit("cuda", 1)
    cpu_seconds, expected = time_fit("cpu", cpu_stride)
    error = np.abs(result.location_scores[::cpu_stride] - expected.location_scores).max()
    print(
        f"{trial_count} x {location_count} x {dimension_count}, {class_count} classes: "
        f"CUDA {seconds:.2f} s ({first_seconds:.2f} s at first), "
        f"peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB; CPU {cpu_seconds:.2f} s for "
        f"{len(expected.location_scores)} locations; largest difference of scores {error:.4f}",
        flush=True,
    )
    # Each device may be this far from the optimum.
    return error < 2 * AGREEMENT_TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = ("TRIALS", "LOCATIONS", "DIMENSIONS")
    parser.add_argument("--shape", type=int, nargs=3, action="append", metavar=sizes)
    parser.add_argument("--classes", type=int, default=2)
    parser.add_argument("--cpu-stride", type=int, default=9, help="1 fits every location")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("There is no CUDA device.")
    print(f"{torch.cuda.get_device_name()} against {cpu_count()} cores")
    passed = [
        compare_devices(shape, options.classes, options.cpu_stride)
        for shape in options.shape or SHAPES
    ]
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
