"""Exclude trials that cannot run, and bound the effect on the result."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from yeasayer.core.errors import InputError, format_values
from yeasayer.core.task import Task

MAX_EXCLUDED_FRACTION = 0.1


def get_exclusion_limit(trial_count: int) -> int:
    """Return the maximum number of trials that may be excluded from `trial_count`."""
    return min(max(1, int(MAX_EXCLUDED_FRACTION * trial_count)), trial_count - 1)


def describe_failure(trial_id: str, reason: str) -> str:
    """Return `reason`, prefixed with the trial's id unless it already names it."""
    return reason if f"rial {trial_id!r}" in reason else f"Trial {trial_id!r}: {reason}"


def exclude_trials(task: Task, reasons: Mapping[str, str]) -> Task:
    """Return `task` without the trials whose ids are keys of `reasons`, and with a note on them.

    Raises:
        InputError: The number of excluded trials exceeds `get_exclusion_limit`.
    """
    excluded = [trial for trial in task.trials if trial.id in reasons]
    if not excluded:
        return task
    count_text = f"{len(excluded):,} of {len(task.trials):,} trials"
    first_failure = describe_failure(excluded[0].id, reasons[excluded[0].id])
    if len(excluded) > (limit := get_exclusion_limit(len(task.trials))):
        raise InputError(
            f"{count_text} cannot run, and at most {limit:,} may be left out. {first_failure}"
        )
    return remove_trials(task, reasons, "they cannot run", first_failure)


def remove_trials(task: Task, trial_ids: Collection[str], cause: str, detail: str) -> Task:
    """Return `task` without `trial_ids`, and with a note that bounds their effect."""
    excluded = [trial for trial in task.trials if trial.id in trial_ids]
    count_text = f"{len(excluded):,} of {len(task.trials):,} trials"
    totals = Counter(trial.label for trial in task.trials)
    counts = Counter(trial.label for trial in excluded)
    if totals[True] and totals[False]:
        # A class's recall moves by at most the fraction of that class that is excluded.
        bound = sum(counts[label] / totals[label] for label in (True, False)) / 2
        count_text += f" ({counts[True]:,} true, {counts[False]:,} false)"
        uncertainty = f"balanced accuracy could differ by up to {100 * bound:.1f} points"
    else:
        bound = len(excluded) / len(task.trials)
        uncertainty = f"the share called true could differ by up to {100 * bound:.1f} points"
    note = (
        f"Left out because {cause}: {count_text}, with ids "
        f"{format_values(trial.id for trial in excluded)}. With them, {uncertainty}, which no "
        f"interval includes. {detail}"
    ).rstrip()
    remaining = tuple(trial for trial in task.trials if trial.id not in trial_ids)
    return replace(task, trials=remaining, notes=(*task.notes, note))
