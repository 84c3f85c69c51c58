import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support.errors import expect_error

from yeasayer.core.errors import InputError, ResourceError
from yeasayer.tables.read import read_table

RECORDS = [
    {"claim": "NA", "premises": ["A.", "B."], "label": True, "weight": 0.5},
    {"claim": "007", "premises": ["C."], "label": False, "weight": None},
]
EXPECTED_ROWS = [
    {"claim": "NA", "premises": "A.\nB.", "label": "true", "weight": "0.5"},
    {"claim": "007", "premises": "C.", "label": "false", "weight": ""},
]


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


@pytest.mark.parametrize("container", [list, iter, pd.DataFrame, pl.DataFrame, pl.LazyFrame])
def test_read_table_returns_same_text_for_each_container(container):
    assert read_table(container(RECORDS)).frame.to_dicts() == EXPECTED_ROWS


def test_read_table_handles_pandas_index_arrays_and_nulls():
    cells = {"p": [np.array(["A.", "B."]), pd.NA], "n": pd.array([1, None], dtype="Int64")}
    frame = pd.DataFrame(cells, index=pd.Index(["x", "y"], name="id"))
    assert read_table(frame).frame.rows() == [("x", "A.\nB.", "1"), ("y", "", "")]


@pytest.mark.parametrize("source", [7, None, ["text"], [], pl.DataFrame()])
def test_read_table_rejects_non_tabular_object(source):
    with pytest.raises(InputError):
        read_table(source)


def test_read_table_maps_class_labels_to_names(datasets):
    dataset = datasets.Dataset.from_dict({"label": [0, 1, -1]})
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["entailment", "other"]))
    assert read_table(dataset).frame["label"].to_list() == ["entailment", "other", ""]


def test_read_table_selects_split_of_saved_dataset(datasets, tmp_path):
    dataset = datasets.Dataset.from_list(RECORDS)
    datasets.DatasetDict(train=dataset, test=dataset.select([1])).save_to_disk(tmp_path)
    assert read_table(tmp_path, split="test").frame.to_dicts() == EXPECTED_ROWS[1:]
    with expect_error("'train', 'test'", parameter="split"):
        read_table(tmp_path)


def test_read_table_loads_hub_name_with_configuration(datasets, monkeypatch):
    def load_dataset(name, configuration):
        if (name, configuration) != ("owner/claims", "easy"):
            raise ConnectionError("No such data set.")
        return datasets.DatasetDict(test=datasets.Dataset.from_list(RECORDS))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read_table("owner/claims:easy").frame.to_dicts() == EXPECTED_ROWS
    with expect_error("No such data set", error_class=ResourceError):
        read_table("owner/other")
    with expect_error("no file", "'owner/claims.csv'"):
        read_table("owner/claims.csv")


def test_read_table_error_is_not_retryable_when_dataset_is_unknown(datasets, monkeypatch):
    def load_dataset(name, configuration):
        raise datasets.exceptions.DatasetNotFoundError(name)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    with expect_error("'owner/other'", "DatasetNotFoundError") as caught:
        read_table("owner/other")
    assert not isinstance(caught.value, ResourceError)


def test_read_table_names_missing_datasets_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with expect_error("pip install datasets"):
        read_table("owner/claims")
