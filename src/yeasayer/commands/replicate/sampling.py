"""Sample a small, class-balanced task that covers every structure with a foil."""

import random
from collections import defaultdict
from dataclasses import replace

from yeasayer.core.task import Task, Trial


def sample_trial_pairs(task: Task, pairs_per_structure: int, seed: int) -> Task:
    """Sample up to `pairs_per_structure` proofs per structure: the true conclusion and one foil.

    Interval widths depend on the number of structures, so sampling whole structures would leave
    too few. For one `seed`, a smaller sample is a subset of a larger one.
    """
    trials_by_structure: defaultdict[str, defaultdict[str, list[Trial]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for trial in task.trials:
        trials_by_structure[trial.group][trial.fields["context"]].append(trial)
    sampled_ids: set[str] = set()
    for structure, trials_by_premises in trials_by_structure.items():
        rng = random.Random(f"{seed} {structure}")
        id_pairs = [
            [
                rng.choice([trial.id for trial in trials if trial.label is label])
                for label in (True, False)
            ]
            for trials in trials_by_premises.values()
            if len({trial.label for trial in trials}) == 2
        ]
        rng.shuffle(id_pairs)
        sampled_ids.update(*id_pairs[:pairs_per_structure])
    note = (
        f"Sampled {len(sampled_ids):,} of {len(task.trials):,} trials: from each structure, up to "
        f"{pairs_per_structure} of its conclusions with one foil each."
    )
    trials = tuple(trial for trial in task.trials if trial.id in sampled_ids)
    return replace(task, trials=trials, notes=(*task.notes, note))
