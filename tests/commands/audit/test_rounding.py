"""The regime is not `absent` when rounding error could explain the result."""

import numpy as np
import pytest
from support.synthetic import (
    make_balanced_labels,
    make_synthetic_outputs,
    make_synthetic_states,
    make_synthetic_task,
)

import yeasayer
from yeasayer.core.collection import Collection, InferenceSettings


def make_source(accurate):
    errors = {"margin_error": 0.01 if accurate else 0.2, "state_error": 0.01}
    check = {"precision": "bfloat16", "trials": 32, "overflowed": False, "accurate": accurate}
    return {"precision": "bfloat16", "precision_check": check | errors}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ({"precision": "float32"}, "absent"),
        (make_source(accurate=True), "absent"),
        (make_source(accurate=False), "inconclusive"),
        ({"precision": "bfloat16"}, "inconclusive"),
    ],
)
def test_regime_is_absent_only_when_the_precision_is_accurate(source, expected):
    rng = np.random.default_rng(0)
    labels, signs, groups = make_balanced_labels()
    outputs = make_synthetic_outputs(
        9 + rng.normal(size=len(labels)), states=make_synthetic_states(0 * signs, rng)
    )
    collection = Collection(
        make_synthetic_task(labels, groups), outputs, InferenceSettings(source=source)
    )
    result = yeasayer.analyze(collection, progress=False)
    assert result.regime == expected
    assert ("--dtype float32" in result.next_step) == (expected == "inconclusive")
