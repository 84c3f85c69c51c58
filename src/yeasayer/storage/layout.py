"""The names of the files that a run owns."""

from pathlib import Path

from yeasayer.storage.manifest import MANIFEST_FILENAME
from yeasayer.storage.output_cache import OUTPUT_CACHE_DIRECTORY, has_shards
from yeasayer.storage.preparation_memo import MEMO_DIRECTORY
from yeasayer.storage.run_record import RECORD_FILENAME

COLLECTION_FILENAME = "collection.json"
RESULT_FILENAME = "result.json"
TRIALS_FILENAME = "trials.parquet"
TEST_TRIALS_FILENAME = "test-trials.parquet"
THRESHOLD_FILENAME = "threshold.json"
EXAMPLES_FILENAME = "threshold-examples.json"
# The rules on the margin of a run that offers no threshold.
REPAIRS_FILENAME = "repairs.json"
PROBE_FILENAME = "probe.safetensors"
CERTIFIED_PROBE_FILENAME = "certified-probe.safetensors"
TEXT_CLASSIFIER_FILENAME = "text-classifier.safetensors"
REPORT_FILENAME = "report.html"
REPLICATION_FILENAME = "replication.md"
HISTORY_DIRECTORY = "history"

RULE_FILENAMES = (
    PROBE_FILENAME,
    CERTIFIED_PROBE_FILENAME,
    TEXT_CLASSIFIER_FILENAME,
    REPAIRS_FILENAME,
    EXAMPLES_FILENAME,
    THRESHOLD_FILENAME,
)
# Files that are computed from the outputs, and are stale once other outputs are analyzed.
DERIVED_FILENAMES = (
    TRIALS_FILENAME,
    TEST_TRIALS_FILENAME,
    *RULE_FILENAMES,
    REPORT_FILENAME,
    RESULT_FILENAME,
)
SAVED_FILENAMES = (COLLECTION_FILENAME, RECORD_FILENAME, *DERIVED_FILENAMES)
OWNED_FILENAMES = (
    *SAVED_FILENAMES,
    MANIFEST_FILENAME,
    REPLICATION_FILENAME,
    "finished.json",
    ".lock",
)


def is_run_directory(directory: Path) -> bool:
    return (directory / MANIFEST_FILENAME).exists() or has_shards(directory)


def find_owning_run(path: Path) -> Path | None:
    """Return the run directory that reserves the absolute `path`, whether or not it exists."""
    for directory in path.parents[:3]:
        # Case-insensitive file systems take `Threshold.JSON` for `threshold.json`.
        match [part.casefold() for part in path.relative_to(directory).parts]:
            case [name]:
                is_reserved = name in OWNED_FILENAMES
            case [parent, _]:
                is_reserved = parent in (OUTPUT_CACHE_DIRECTORY, MEMO_DIRECTORY)
            case [parent, _, name]:
                is_reserved = parent == HISTORY_DIRECTORY and name in OWNED_FILENAMES
        if is_reserved and is_run_directory(directory):
            return directory
    return None
