"""What a run needs to know about a backend that reads a sequence classifier's head."""

from typing import Protocol, runtime_checkable

from yeasayer.core.task import Task

# The key of a backend's metadata that lists a classifier's labels. Other backends omit it.
CLASSIFIER_LABELS = "classifier_labels"


@runtime_checkable
class ClassifierBackend(Protocol):
    """A backend that returns a margin and states at the last input position, but no reply."""

    def adapt_task(self, task: Task) -> Task:
        """Return `task` without the default prompt's question and answer instruction."""
        ...
