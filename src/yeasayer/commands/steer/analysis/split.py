"""A single train/test split: margins steered by different vectors cannot be pooled over folds."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from yeasayer.core.arrays import Bools
from yeasayer.core.errors import InputError
from yeasayer.core.options import Intervals
from yeasayer.core.task import Task
from yeasayer.evaluation.plan import EvaluationPlan, get_labels
from yeasayer.stats.folds import Folds, encode_groups


@dataclass(frozen=True)
class DataSplit:
    task: Task
    evaluation_plan: EvaluationPlan


def split_task(task: Task, seed: int, intervals: Intervals) -> tuple[DataSplit, DataSplit]:
    """Split the groups into training and held-out halves at random, independently of labels."""
    labels, groups = get_labels(task), encode_groups([trial.group for trial in task.trials])
    test_mask = np.random.default_rng([seed, 6]).permutation(int(groups.max()) + 1)[groups] % 2 == 0

    def build_split(row_mask: Bools) -> DataSplit:
        if labels[row_mask].any() and not labels[row_mask].all():
            subset = replace(task, trials=tuple(compress(task.trials, row_mask)))
            plan = EvaluationPlan.from_task(subset, seed, intervals)
            # Five folds suffice to select a layer and heads, and to fit thresholds.
            plan = replace(plan, folds=Folds(plan.folds.inner, plan.folds.inner))
            if plan.can_fit:
                return DataSplit(subset, plan)
        raise InputError(
            "Steering fits directions on half of the groups and scores them on the rest, so each "
            f"half needs both labels in several groups; got {int(groups.max()) + 1:,} groups in "
            "total. Use more trials, or another --group."
        )

    return build_split(~test_mask), build_split(test_mask)
