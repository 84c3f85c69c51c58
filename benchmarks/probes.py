"""Nested probes against scikit-learn, on the same work: `python -m benchmarks.probes`."""

import argparse
import warnings
from functools import partial

import numpy as np
from joblib import Parallel, cpu_count, delayed, parallel_config
from threadpoolctl import threadpool_limits

from benchmarks.timing import measure_median_times, time_call
from tests.support.reference_probe import compute_reference_scores
from tests.support.synthetic_states import make_correlated_states
from yeasayer.probes.nested import AUC_TIE_TOLERANCE, fit_nested_probe
from yeasayer.probes.results import NestedProbe
from yeasayer.stats.auc import compute_auc
from yeasayer.stats.folds import Folds
from yeasayer.stats.thresholds import fit_threshold

SHAPES = ((1200, 33, 960), (1200, 37, 4096))
MAX_VALUE_COUNT = 50_000_000  # By default: all layers of the first shape, and ten of the second.
TOLERANCES = 10 ** -np.arange(4, 10, 0.5)
SOLVERS = ("lbfgs", "newton-cg")  # The others take several times as long.
AGREEMENT_TOLERANCE = 1e-2
TARGET_SPEEDUP = 10


def build_workload(options, shape):
    """Return the states of evenly spaced layers, the labels and the groups."""
    if options.states:
        states = np.load(options.states, mmap_mode="r")
        trial_count, total_layer_count, dimension_count = states.shape
        labels, groups = np.load(options.labels).astype(bool), np.load(options.groups)
        groups = np.unique(groups, return_inverse=True)[1]
    else:
        trial_count, total_layer_count, dimension_count = shape
        labels, groups = np.arange(trial_count) % 2 == 0, np.arange(trial_count) // 2
    layer_count = min(
        options.layers or max(1, MAX_VALUE_COUNT // (trial_count * dimension_count)),
        total_layer_count,
    )
    layers = ((np.arange(layer_count) + 0.5) * total_layer_count / layer_count).astype(int)
    if options.states:
        return [np.array(states[:, layer], dtype=np.float32) for layer in layers], labels, groups
    # As in a real model, early layers have no signal and the second half is nearly separable.
    separations = np.interp(layers / total_layer_count, [0.15, 0.5], [0, 5])
    layer_states = [
        make_correlated_states(labels, groups, dimension_count, separation, seed=layer)
        for layer, separation in zip(layers, separations, strict=True)
    ]
    return layer_states, labels, groups


def generate_workloads(options):
    """Yield the name, layer states, labels and folds of each workload."""
    for shape in [None] if options.states else options.shape or SHAPES:
        layer_states, labels, groups = build_workload(options, shape)
        for fold_count in options.folds:
            # Many groups give ten folds by themselves; other counts need that many groups.
            folds = Folds.from_groups(groups, seed=0)
            if folds.count != fold_count:
                folds = Folds.from_groups(groups % fold_count, seed=0)
            size = f"{len(labels)} x {len(layer_states)} x {layer_states[0].shape[1]}"
            yield f"{size}, {folds.count} outer folds", layer_states, labels, folds


def fit_sklearn_probes(states, labels, train_masks, test_mask, settings):
    """Score `test_mask` once for each row of `train_masks`. Equal masks are fitted once."""
    warnings.simplefilter("ignore")  # lbfgs often stops at its limit of 100 steps.
    unique_masks, mask_indices = np.unique(train_masks, axis=0, return_inverse=True)
    return np.array(
        [
            compute_reference_scores(states, labels, train_mask, test_mask, settings)
            for train_mask in unique_masks
        ]
    )[mask_indices]


def run_sklearn_nested(layer_states, labels, folds: Folds, settings):
    """Run the same nested layer selection with one scikit-learn fit at a time on each core."""
    train_masks = np.vstack([folds.train_mask.T, np.ones(len(labels), dtype=bool)])
    inner_splits = [
        (layer_index, folds.inner == inner_fold)
        for layer_index in range(len(layer_states))
        for inner_fold in np.unique(folds.inner)
    ]
    fit = delayed(partial(fit_sklearn_probes, settings=settings))
    split_scores = Parallel()(
        fit(layer_states[layer_index], labels, train_masks & ~test_mask, test_mask)
        for layer_index, test_mask in inner_splits
    )
    inner_scores = np.zeros((len(layer_states), *train_masks.shape))
    for (layer_index, test_mask), scores in zip(inner_splits, split_scores, strict=True):
        inner_scores[layer_index][:, test_mask] = scores
    selected_layers, thresholds = [], []
    for fold, train_mask in enumerate(train_masks):
        aucs = np.array(
            [compute_auc(scores[fold, train_mask], labels[train_mask]) for scores in inner_scores]
        )
        selected_layers.append(np.argmax(aucs >= aucs.max() - AUC_TIE_TOLERANCE))
        thresholds.append(
            fit_threshold(inner_scores[selected_layers[-1], fold, train_mask], labels[train_mask])
        )
    outer_scores = Parallel()(
        fit(layer_states[layer_index], labels, train_mask[None], slice(None))
        for layer_index, train_mask in zip(selected_layers, train_masks, strict=True)
    )
    return np.vstack(outer_scores)[folds.outer, np.arange(len(labels))], selected_layers, thresholds


def select_fastest_solver(candidates, layer_states, labels, train_mask):
    """Return the fastest of `candidates` on one fit per layer. Also starts joblib's workers."""

    def fit_sample(settings):
        Parallel()(
            delayed(fit_sklearn_probes)(states, labels, train_mask[None], ~train_mask, settings)
            for states in layer_states
        )

    return min(
        candidates, key=lambda settings: min(time_call(fit_sample, settings)[0] for _ in range(3))
    )


@threadpool_limits.wrap(1)
def compute_converged_scores(states, labels, train_mask):
    return compute_reference_scores(states.astype(np.float64), labels, train_mask, ~train_mask)


def find_agreeing_settings(layer_states, labels, train_mask):
    """Yield each solver's loosest tolerance whose scores agree with a converged fit."""
    expected = [compute_converged_scores(states, labels, train_mask) for states in layer_states]
    fit = delayed(fit_sklearn_probes)
    for solver in SOLVERS:
        for tolerance in TOLERANCES:
            settings = {"solver": solver, "tol": tolerance, "max_iter": 10_000}
            scores = Parallel()(
                fit(states, labels, train_mask[None], ~train_mask, settings)
                for states in layer_states
            )
            if np.abs(np.vstack(scores) - expected).max() < AGREEMENT_TOLERANCE:
                yield settings
                break


def compute_max_error(layer_states, labels, folds: Folds, scores, selected_layers):
    """Return the largest log-odds error against converged scikit-learn in the first two folds."""
    return max(
        np.abs(
            scores[~train_mask]
            - compute_converged_scores(layer_states[layer_index], labels, train_mask)
        ).max()
        for layer_index, train_mask in zip(selected_layers[:2], folds.train_mask.T, strict=False)
    )


def compare_with_sklearn(layer_states, labels, folds, options):
    sample = (
        layer_states[:: max(1, len(layer_states) // 4)],
        labels,
        (folds.inner != 0) & (folds.outer != 0),
    )
    baseline_settings = {
        "default": select_fastest_solver([{"solver": solver} for solver in SOLVERS], *sample)
    }
    if options.agreeing:
        settings = select_fastest_solver([*find_agreeing_settings(*sample)], *sample)
        baseline_settings[f"tol {settings['tol']:.0e}"] = settings
    functions = [
        partial(
            fit_nested_probe,
            [partial(np.asarray, states) for states in layer_states],
            labels,
            folds,
        )
    ]
    functions += [
        partial(run_sklearn_nested, layer_states, labels, folds, settings)
        for settings in baseline_settings.values()
    ]
    result: NestedProbe
    (yeasayer_seconds, result), *baselines = measure_median_times(functions, options.repeats)

    def print_result(name, seconds, scores, selected_layers, suffix=""):
        max_error = compute_max_error(layer_states, labels, folds, scores, selected_layers)
        quality = f"AUC {compute_auc(scores, labels):.4f}  log-odds error {max_error:.4f}"
        print(f"  {name:33}{seconds:6.2f} s  {quality}{suffix}", flush=True)
        return max_error

    agrees = (
        print_result("yeasayer", yeasayer_seconds, result.scores, result.selected_locations)
        < AGREEMENT_TOLERANCE
    )
    for (name, settings), (seconds, (scores, selected_layers, _)) in zip(
        baseline_settings.items(), baselines, strict=True
    ):
        same_layer_count = np.sum(result.selected_locations == selected_layers[:-1])
        suffix = f"  same layer {same_layer_count}/{folds.count}  {seconds / yeasayer_seconds:.1f}x"
        print_result(
            f"scikit-learn {settings['solver']}, {name}", seconds, scores, selected_layers, suffix
        )
    return agrees and baselines[0][0] / yeasayer_seconds >= TARGET_SPEEDUP


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description)
    sizes = ("TRIALS", "LAYERS", "DIMENSIONS")
    parser.add_argument("--shape", type=int, nargs=3, action="append", metavar=sizes)
    parser.add_argument("--states", help="a .npy file of that shape, in place of synthetic states")
    parser.add_argument("--labels", help="a .npy file to go with --states")
    parser.add_argument("--groups", help="a .npy file to go with --states")
    parser.add_argument("--layers", type=int, help="how many to probe, evenly spread")
    parser.add_argument("--folds", type=int, nargs="+", default=[10], choices=range(3, 41))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--agreeing", action="store_true", help="also time scikit-learn at an agreeing tolerance"
    )
    options = parser.parse_args()
    if options.states and not (options.labels and options.groups):
        parser.error("--states needs --labels and --groups")
    return options


def main():
    options, passed = parse_arguments(__doc__), []
    with parallel_config("loky", n_jobs=cpu_count(), inner_max_num_threads=1):
        for name, *workload in generate_workloads(options):
            print(name)
            passed.append(compare_with_sklearn(*workload, options))
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
