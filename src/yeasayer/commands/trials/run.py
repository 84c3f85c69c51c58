"""Load and preview a task's trials, with no model."""

from typing import Any

from yeasayer.commands.inputs import load_tracked_task
from yeasayer.core.base_config import document_options
from yeasayer.core.configs import DataConfig
from yeasayer.core.task import Task


@document_options([DataConfig])
def load_task(source: object, **options: Any) -> Task:
    """Load a built-in task by name, a file, a hub data set, a data frame or a list of dicts.

    A `Task` is returned with any prompt options and `limit` applied.
    """
    return load_tracked_task(source, DataConfig(**options))


def preview(task: Task, *, color: bool = False, width: int = 100) -> str:
    """Return the trial counts and the first rendered prompts, as text."""
    from yeasayer.commands.trials.report import build_task_report
    from yeasayer.reporting.terminal import render_terminal_text

    return render_terminal_text(build_task_report(task), color=color, width=width)
