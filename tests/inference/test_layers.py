"""Capturing the hidden states of a subset of layers."""

import numpy as np
import pytest
from support.errors import expect_error
from support.tiny_models import make_answering_model, save_tiny_model

import yeasayer
from yeasayer.core.layers import get_layer_indices, parse_layer_selection
from yeasayer.core.methods import PREFILLED_NEGATIVE, PREFILLED_POSITIVE
from yeasayer.core.outputs import LAST_INPUT

FAST_OPTIONS = {"limit": 48, "max_new_tokens": 1, "controls": False, "progress": False}


@pytest.fixture(scope="module", name="model_path")
def save_model(tmp_path_factory):
    return save_tiny_model(
        tmp_path_factory.mktemp("model"), make_answering_model(num_hidden_layers=5)
    )


@pytest.mark.parametrize(
    ("selection", "layers"),
    [
        ("3", (3, 10)),
        ("8, 2-4,3", (2, 3, 4, 8, 10)),
        ("Every-4", (0, 4, 8, 10)),
        ("10", (10,)),
        ("0-9", ()),
        ("every-1", ()),
    ],
)
def test_parse_layer_selection_accepts_lists_ranges_and_strides(selection, layers):
    assert parse_layer_selection(selection, 10) == layers


@pytest.mark.parametrize(
    "selection", ["", "11", "-1", "4-2", "every-0", "middle", "1,,2", "9" * 5000]
)
def test_parse_layer_selection_names_valid_range_when_invalid(selection):
    with expect_error("0 to 10", parameter="layers"):
        parse_layer_selection(selection, 10)


def test_collect_preserves_indices_and_states_of_selected_layers(model_path):
    full_outputs = yeasayer.collect(model_path, "facts", **FAST_OPTIONS).outputs
    subset_outputs = yeasayer.collect(model_path, "facts", layers=[1, 3], **FAST_OPTIONS).outputs
    for position, states in subset_outputs.states.items():
        assert get_layer_indices(states) == [1, 3, 5]
        assert subset_outputs.arrays[position].shape[1] == 3
        for layer in get_layer_indices(states):
            np.testing.assert_array_equal(
                states.get_layer(layer), full_outputs.states[position].get_layer(layer)
            )


def test_probe_uses_model_layer_indices_when_layers_are_selected(model_path, tmp_path):
    result = yeasayer.audit(
        model_path, "facts", layers="3", out=tmp_path / "subset", **FAST_OPTIONS
    )
    full_result = yeasayer.audit(model_path, "facts", out=tmp_path / "full", **FAST_OPTIONS)
    rows = {(row.position, row.layer): row for row in full_result.probe.profile}
    assert {row.layer for row in result.probe.profile} == {3, 5}
    for row in result.probe.profile:
        expected = rows[row.position, row.layer]
        assert (row.probe_auc, row.lens_auc) == pytest.approx(
            (expected.probe_auc, expected.lens_auc)
        )
    assert yeasayer.analyze(tmp_path / "subset", progress=False).to_dict() == result.to_dict()

    subset_to_full = yeasayer.compare([result, full_result], transfer=True, progress=False)
    assert [transfer.site.layer in (3, 5) for transfer in subset_to_full.transfer] == [True]
    full_to_subset = yeasayer.compare([full_result, result], transfer=True, progress=False)
    assert not full_to_subset.transfer
    assert "--layers" in " ".join(full_to_subset.notes)


def test_collect_rejects_layers_when_states_are_disabled(model_path):
    with expect_error("`layers`", parameter="states"):
        yeasayer.collect(model_path, "facts", layers="3", states=False, **FAST_OPTIONS)


def test_layers_applies_to_ccs_states(model_path):
    collection = yeasayer.collect(model_path, "facts", layers="3", methods="ccs", **FAST_OPTIONS)
    for variant in (PREFILLED_POSITIVE, PREFILLED_NEGATIVE):
        assert get_layer_indices(collection.variants[variant].states[LAST_INPUT]) == [3, 5]
    subset_result = yeasayer.analyze(collection, methods="ccs", progress=False)
    full_result = yeasayer.audit(model_path, "facts", methods="ccs", **FAST_OPTIONS)
    assert subset_result.table["method_ccs_score"].equals(full_result.table["method_ccs_score"])
