"""Read a data set of the `datasets` library from the Hub, a directory or memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from yeasayer.core.errors import InputError, ResourceError, format_download_failure, format_values
from yeasayer.tables.cells import RecordStream, build_table_from_records
from yeasayer.tables.table import Table, check_shape


def read_hub(name: str, split: str | None, json_column: str | None = None) -> Table:
    """Load "owner/name", "owner/name:configuration" or a directory."""
    try:
        import datasets
    except ImportError as error:
        raise InputError(
            f"{name!r} is not a file. To load it as a data set: `pip install datasets`."
        ) from error
    directory = Path(name)
    repository, _, configuration = (name, "", "") if directory.is_dir() else name.partition(":")
    try:
        if (directory / "state.json").is_file() or (directory / "dataset_dict.json").is_file():
            dataset = datasets.load_from_disk(name)
        else:
            dataset = datasets.load_dataset(repository, configuration or None)
    except Exception as error:  # Its errors, and those of its HTTP client, share no other base.
        # A ValueError or a generation error is about the configuration or the data, not the Hub.
        is_content_error = isinstance(error, ValueError | datasets.exceptions.DatasetBuildError)
        if not (directory.is_dir() or is_content_error):
            failure = format_download_failure("it as a data set", error)
            is_unknown_name = isinstance(error, datasets.exceptions.FileNotFoundDatasetsError)
            error_class = InputError if is_unknown_name else ResourceError
            raise error_class(f"{name!r} is not a file. {failure}") from error
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"{name!r} is not a file, and cannot be loaded as a data set: {reason} Check the "
            "path, or the name (owner/name or owner/name:configuration)."
        ) from error
    return build_table_from_dataset(name, dataset, split, json_column)


def build_table_from_dataset(
    name: str, dataset: Any, split: str | None, json_column: str | None = None
) -> Table:
    """Read a Dataset, or one split of a DatasetDict, with class labels spelled by name."""
    if isinstance(dataset, Mapping):
        if split is None and len(dataset) == 1:
            (split,) = dataset
        if split not in dataset:
            raise InputError(
                f"{name} has the splits {format_values(dataset)}. Choose one with --split."
            )
        dataset = dataset[split]
    elif split is not None:
        raise InputError(f"{name} has no splits, so --split does not apply.")
    if not hasattr(dataset, "num_rows"):
        raise InputError(f"{name} is a stream. Pass a part of it: list(dataset.take(1000)).")
    check_shape(name, dataset.num_rows, dataset.num_columns)
    # A class index does not identify its meaning: in GLUE, 0 is entailment.
    class_names = {
        column: dict(enumerate(feature.names))
        for column, feature in dataset.features.items()
        if hasattr(feature, "names")
    }
    records = (
        row | {column: names.get(row[column]) for column, names in class_names.items()}
        for batch in dataset.with_format("arrow").iter(1_000)
        for row in batch.to_pylist()
    )
    return build_table_from_records(
        RecordStream(name, enumerate(records, start=1)), json_column=json_column
    )
