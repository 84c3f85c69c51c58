"""Measure what the saved probe loses against the best site, on simulated hidden states."""

import argparse
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from yeasayer.core.arrays import Floats, Labels
from yeasayer.core.outputs import LAST_INPUT
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.probes.nested import fit_nested_probe
from yeasayer.probes.results import LinearProbe
from yeasayer.repairs.calibrators import evaluate_probe
from yeasayer.repairs.layer_selection import LayerSelector
from yeasayer.repairs.results import ProbeSite
from yeasayer.stats.bootstrap import ClusterBootstrap
from yeasayer.stats.folds import Folds
from yeasayer.stats.thresholds import compute_balanced_accuracy

MAX_MEAN_LOSS = 0.01
MIN_COVERAGE = 0.9
_DIMENSION_COUNT = 16
_LAYER_CORRELATION = 0.9
_GROUP_VARIANCE = 0.3
_POPULATION_SIZE = 24_000

# The distance between class means at each of 12 layers, in standard deviations.
_PLATEAU = (0, 0.5, 1, 1.5, 2, *[2.5] * 7)
_PEAK = (0, 0.5, 1, 1.4, 1.8, 2.1, 2.3, 2.5, 2.4, 2.3, 2.2, 2.1)
# The worst case: each layer adds about one point, which few labels cannot resolve.
_SLOW_RISE = tuple(np.linspace(1.4, 2.5, 12))
_SATURATED = (0, 1, 2, 3, 3.5, 4, 4.5, *[5] * 5)


@dataclass(frozen=True)
class Setting:
    separations: tuple[float, ...]
    trial_count: int = 300
    group_size: int = 1
    class_count: int = 2

    def draw_states(self, count: int, rng: np.random.Generator) -> tuple[Labels, Floats]:
        """Return labels and (layers, trials, dimensions) states, correlated between layers."""
        classes = rng.integers(self.class_count, size=count)
        shape = len(self.separations), count, _DIMENSION_COUNT
        states = rng.normal(size=shape)
        if self.group_size > 1:
            shared = rng.normal(size=shape)[:, np.arange(count) // self.group_size]
            states = np.sqrt(1 - _GROUP_VARIANCE) * states + np.sqrt(_GROUP_VARIANCE) * shared
        for layer in range(1, len(states)):
            states[layer] *= np.sqrt(1 - _LAYER_CORRELATION**2)
            states[layer] += _LAYER_CORRELATION * states[layer - 1]
        states[:, np.arange(count), classes] += np.array(self.separations)[:, None] / np.sqrt(2)
        return classes == 0 if self.class_count == 2 else classes, states


SETTINGS = {
    "plateau, 300 rows": Setting(_PLATEAU),
    "peak, 300 rows": Setting(_PEAK),
    "peak, 30 groups of 10": Setting(_PEAK, group_size=10),
    "saturated, 300 rows": Setting(_SATURATED),
    "slow rise, 100 rows": Setting(_SLOW_RISE, 100),
    "slow rise, 300 rows": Setting(_SLOW_RISE),
    "slow rise, 1,000 rows": Setting(_SLOW_RISE, 1000),
    "peak, 5 classes, 300 rows": Setting(_PEAK, class_count=5),
}


def simulate_audits(setting: Setting, run_count: int, rng: np.random.Generator) -> Floats:
    """Return a row for each run: both costs, the true loss, the promise's error, and coverage."""
    population_labels, population = setting.draw_states(_POPULATION_SIZE, rng)
    layers = range(1, len(setting.separations) + 1)
    sites = [ProbeSite(position=LAST_INPUT, layer=n, cost=n / len(layers)) for n in layers]
    groups = np.arange(setting.trial_count) // setting.group_size

    def compute_true_accuracy(probe: LinearProbe) -> float:
        scores = population[probe.location_index] @ probe.weights + probe.intercept
        verdicts = scores > probe.threshold if scores.ndim == 1 else scores.argmax(axis=1)
        return compute_balanced_accuracy(verdicts == population_labels, population_labels)

    rows = []
    for seed in range(run_count):
        labels, states = setting.draw_states(setting.trial_count, rng)
        folds, bootstrap = Folds.from_groups(groups, seed), ClusterBootstrap(groups, labels, seed)
        plan = EvaluationPlan(
            labels, groups, folds, bootstrap, seed, class_count=setting.class_count
        )
        best = fit_nested_probe(
            [layer.copy for layer in states],
            labels,
            folds,
            select_alternative=LayerSelector(sites, groups),
        )
        saved = best.alternative
        assert saved is not None
        promise = evaluate_probe(plan, saved).predictions.balanced_accuracy.to_estimate()
        accuracy = compute_true_accuracy(saved.final)
        rows.append(
            [
                *(sites[fit.final.location_index].cost for fit in (best, saved)),
                compute_true_accuracy(best.final) - accuracy,
                (promise.value or 0) - accuracy,
                not (promise.is_above(accuracy) or promise.is_below(accuracy)),
            ]
        )
    return np.array(rows)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m validation.early_exit", description=__doc__)
    parser.add_argument("--runs", type=int, default=100, help="simulations of a setting")
    run_count, has_failed = parser.parse_args(arguments).runs, False
    titles = "Best's cost", "Saved cost", "Mean loss", "95th percentile", "Bias", "Coverage"
    print(f"| Setting | {' | '.join(titles)} |\n|---|{'---:|' * len(titles)}")
    for name, setting in SETTINGS.items():
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        rows = simulate_audits(setting, run_count, rng)
        best_cost, cost, loss, bias, coverage = rows.mean(axis=0)
        print(
            f"| {name} | {best_cost:.0%} | {cost:.0%} | {100 * loss:.1f} | "
            f"{100 * np.quantile(rows[:, 2], 0.95):.1f} | {100 * bias:+.1f} | {coverage:.0%} |"
        )
        has_failed |= loss > MAX_MEAN_LOSS or coverage < MIN_COVERAGE
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
