"""The false-positive rate of each test at the 5% level, under the null hypothesis."""

from collections import Counter

import numpy as np

from validation.distributions import Distribution
from validation.fitting import build_ladder_predictions, build_layer_loaders, fit_probe
from yeasayer.commands.audit.analysis.permutation_tests import (
    run_refitted_tests,
    run_unfitted_tests,
)
from yeasayer.core.progress import Progress

SIGNIFICANCE_LEVEL = 0.05
# The minimum for which a p-value can reach SIGNIFICANCE_LEVEL.
_REFIT_COUNT = 19


def count_rejections(
    distribution: Distribution, run_count: int, rng: np.random.Generator
) -> Counter[str]:
    """Count rejections by test. Refitted tests run if the distribution has hidden states."""
    rejection_counts: Counter[str] = Counter()
    for seed in range(run_count):
        sample = distribution.draw_sample(rng)
        plan = sample.build_plan(seed)
        if distribution.layer_count:
            states = distribution.draw_states(sample, rng)
            ladder = build_ladder_predictions(
                plan, sample.replies, sample.margins, fit_probe(plan, states)
            )
            tests = run_refitted_tests(
                plan, ladder, build_layer_loaders(states), _REFIT_COUNT, Progress()
            )
            rejection_counts["gain"] += (
                ladder.probe_gain.compute_one_sided_p_value() <= SIGNIFICANCE_LEVEL
            )
        else:
            tests = run_unfitted_tests(
                plan, build_ladder_predictions(plan, sample.replies, sample.margins, None)
            )
        rejection_counts.update(
            {test.rung: int(test.p_value <= SIGNIFICANCE_LEVEL) for test in tests}
        )
    return rejection_counts
