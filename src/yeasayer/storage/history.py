"""`history/`: the files that a save replaced or withdrew, in one numbered directory per save."""

from collections.abc import Sequence
from pathlib import Path

from yeasayer.core.files import discard_partial_files
from yeasayer.storage.layout import HISTORY_DIRECTORY
from yeasayer.storage.run_record import RECORD_FILENAME
from yeasayer.storage.writes import write_files_atomically


def archive_files(run_directory: Path, names: Sequence[str]) -> Path:
    """Copy the files `names` to a new directory, and return it. The caller holds the lock."""
    history_directory = run_directory / HISTORY_DIRECTORY
    indices = [int(path.name) for path in history_directory.glob("*") if path.name.isdecimal()]
    last_index = max(indices, default=0)
    discard_partial_files(history_directory / str(last_index))
    # An archived rule finds its model through the record.
    paths = [path for name in (*names, RECORD_FILENAME) if (path := run_directory / name).exists()]
    directory = history_directory / str(last_index + 1)
    write_files_atomically(
        {directory / path.name: path.read_bytes() for path in paths}, mode_directory=run_directory
    )
    return directory
