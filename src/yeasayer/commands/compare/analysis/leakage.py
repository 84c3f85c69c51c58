"""Find the target trials whose content a probe has seen in the source task."""

import re

import numpy as np

from yeasayer.commands.compare.analysis.alignment import normalize_whitespace
from yeasayer.core.arrays import Bools
from yeasayer.core.task import Task


def compute_unseen_mask(source: Task, target: Task) -> Bools:
    """Return a mask of the target trials whose group shares no subject with `source`."""
    (source_texts, source_subjects), (texts, subjects) = (
        _extract_texts_and_subjects(source),
        _extract_texts_and_subjects(target),
    )
    all_source_texts, all_source_subjects = (
        set().union(*source_texts),
        set().union(*source_subjects),
    )
    seen_groups = {
        trial.group
        for trial, trial_texts, trial_subjects in zip(target.trials, texts, subjects, strict=True)
        if not (
            all_source_texts.isdisjoint(trial_subjects)
            and all_source_subjects.isdisjoint(trial_texts)
        )
    }
    return np.array([trial.group not in seen_groups for trial in target.trials])


def _extract_texts_and_subjects(task: Task) -> tuple[list[set[str]], list[set[str]]]:
    """Return each trial's set of texts, and the subset that are its subjects.

    The subject is the context or, without one, every text: a candidate such as a coordinate pair
    has no meaning without its context. The group name is also a subject if the trial mentions it.
    """
    columns = {
        name: [normalize_whitespace(text).casefold() for text in task.get_column(name)]
        for name in task.prompt.columns
    }
    varying_columns = {name: column for name, column in columns.items() if len(set(column)) > 1}
    texts, subjects = [], []
    for row, trial in enumerate(task.trials):
        trial_texts = {column[row] for column in varying_columns.values()}
        group = normalize_whitespace(trial.group).casefold()
        is_group_mentioned = re.search(r"[^\W\d_]{2}", group) and any(
            group in text for text in trial_texts
        )
        group_names = {group} if is_group_mentioned else set()
        texts.append(trial_texts | group_names)
        subjects.append(
            (
                {varying_columns[task.context][row]}
                if task.context in varying_columns
                else trial_texts
            )
            | group_names
        )
    return texts, subjects
