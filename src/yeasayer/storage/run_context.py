"""The state that all stages of one run share."""

from dataclasses import dataclass, field

from yeasayer.core.progress import Progress
from yeasayer.storage.run_directory import RunDirectory


@dataclass(frozen=True)
class RunContext:
    """Where a run caches outputs and reports progress, with its seed and its device.

    Attributes:
        directory: The run directory. By default, outputs are cached only in memory.
        device: The device of auxiliary models and probes. None selects the fastest available.
    """

    directory: RunDirectory = field(default_factory=RunDirectory)
    progress: Progress = field(default_factory=Progress)
    seed: int = 0
    device: str | None = None
