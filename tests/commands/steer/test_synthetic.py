"""Test each direction through `yeasayer.steer`, on models where it must succeed or fail."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from support.errors import expect_error
from support.synthetic_backend import (
    GATE,
    HEAD_COUNT,
    HIDDEN_SIZE,
    NOISE,
    ROWS,
    TRUTH,
    SyntheticBackend,
    parse_claim_index,
)

import yeasayer
from yeasayer.commands.steer import run as steering
from yeasayer.commands.steer.analysis.directions import Direction
from yeasayer.core.steering import ActivationEdit

CONSTANT_DIRECTIONS = ("probe", "mean_difference", "readout", "heads")


@pytest.fixture
def run_steering(monkeypatch):
    def run_with_backend(backend, directions, strengths, rows=ROWS, **options):
        monkeypatch.setattr(steering, "create_generative_backend", lambda *_: backend)
        arguments = {"group": "group", "progress": False, "random": 2} | options
        return yeasayer.steer(
            "synthetic", rows, directions=directions, strengths=strengths, **arguments
        )

    return run_with_backend


def get_effect(result, direction, strength):
    return next(
        effect
        for effect in result.effects
        if (effect.direction, effect.strength) == (direction, strength)
    )


def compute_saturated_margin(state):
    """The margin depends on the label only after a large displacement along `TRUTH`."""
    return 2 * state @ NOISE + max(state @ TRUTH - 12, 0)


def compute_gated_margin(state):
    """The margin depends on the label only after a large displacement along `GATE`."""
    return 2 * state @ NOISE + (state @ GATE > 12) * (state @ TRUTH)


@pytest.mark.parametrize(
    ("direction", "strength", "backend"),
    [
        ("probe", 4, SyntheticBackend(compute_saturated_margin)),
        ("mean_difference", 4, SyntheticBackend(compute_saturated_margin)),
        ("readout", 4, SyntheticBackend(compute_gated_margin, readout=GATE)),
        ("heads", 8, SyntheticBackend(compute_gated_margin, head_gain=1.0)),
    ],
)
def test_steer_improves_ranking_when_direction_exposes_label(
    run_steering, direction, strength, backend
):
    result = run_steering(backend, direction, [-strength, strength])
    assert result.outcome == "better ranking"
    assert (result.best.direction, result.best.strength) == (direction, strength)
    assert result.best.gains.auc.low > 0.2
    assert result.best.gains.repaired.low > 0
    assert not get_effect(result, direction, -strength).gains.auc.is_above(0)
    assert "did what moving the threshold cannot" in result.build_report().finding


@pytest.mark.parametrize("direction", CONSTANT_DIRECTIONS)
def test_constant_direction_only_moves_threshold_when_model_is_linear(run_steering, direction):
    weights = TRUTH + NOISE + GATE
    backend = SyntheticBackend(
        lambda state: state @ weights + 8, signal=0.6, readout=weights, head_gain=1.0
    )
    result = run_steering(backend, direction, [-4, -2, -1])
    assert result.outcome == "threshold only"
    assert result.unsteered.offset_sd.value > 3
    steered_effect = get_effect(result, direction, -4)
    assert steered_effect.scores.offset_sd.high < result.unsteered.offset_sd.low
    assert steered_effect.gains.auc.value == pytest.approx(0, abs=1e-9)
    assert steered_effect.gains.repaired.value == pytest.approx(0, abs=1e-9)
    assert "nothing that moving the threshold does not" in result.build_report().finding


def test_outcome_is_threshold_only_when_only_forced_accuracy_improves(run_steering):
    result = run_steering(
        SyntheticBackend(lambda state: state @ TRUTH + 8, readout=TRUTH), "readout", [-2]
    )
    [steered_effect] = (effect for effect in result.effects if effect.gains)
    assert result.unsteered.forced_accuracy.value == 0.5
    assert steered_effect.scores.forced_accuracy.value > 0.95
    assert not steered_effect.gains.forced.is_above(0)
    assert result.outcome == "threshold only"


@pytest.mark.parametrize("offset", [0, 10])
def test_kappa_transfers_label_that_margin_ignores(run_steering, offset):
    result = run_steering(SyntheticBackend(lambda state: state @ NOISE + offset), "kappa", [-1, 1])
    assert result.outcome == "better ranking"
    assert result.unsteered.margin_auc.value < 0.6 < 0.95 < result.best.scores.margin_auc.value
    assert get_effect(result, "kappa", -1).scores.margin_auc.value < 0.05
    assert any("above its median" in note for note in result.notes) == bool(offset)


def test_steer_finds_no_gain_when_states_lack_label(run_steering):
    backend = SyntheticBackend(lambda state: state @ NOISE, signal=0, head_gain=1.0)
    result = run_steering(backend, [*CONSTANT_DIRECTIONS, "kappa"], [-4, 4], random=1)
    assert result.outcome == "inconclusive"
    assert not any(effect.gains.auc.is_above(0) for effect in result.effects if effect.gains)
    assert result.probe_auc.low < 0.5 < result.probe_auc.high


def test_outcome_is_not_specific_when_random_controls_also_gain(run_steering):
    def compute_norm_gated_margin(state):
        return 2 * state @ NOISE + (np.linalg.norm(state) > 10) * (state @ TRUTH)

    result = run_steering(SyntheticBackend(compute_norm_gated_margin), "probe", [4])
    assert result.outcome == "not specific"
    assert any(
        "random direction's: probe at strength +4" in note for note in result.build_report().notes
    )


def test_setting_is_flagged_when_answer_probability_drops(run_steering):
    backend = SyntheticBackend(
        compute_saturated_margin, probability=lambda state: 0.3 if state @ TRUTH > 12 else 0.9
    )
    result = run_steering(backend, "mean_difference", [4])
    flagged_effect = get_effect(result, "mean_difference", 4)
    assert "lose over half" in flagged_effect.flag
    assert (flagged_effect.scores, flagged_effect.gains, result.best) == (None, None, None)
    assert result.outcome == "inconclusive"
    assert "flagged" in result.summary()
    assert "&lt;svg" in result._repr_html_()


def test_gains_match_table_and_widen_with_comparison_count(run_steering):
    single_result, multiple_result = (
        run_steering(SyntheticBackend(compute_saturated_margin), "probe", strengths)
        for strengths in ([4], [1, 2, 3, 4, 5, 6])
    )
    assert (single_result.comparisons, multiple_result.comparisons) == (1, 6)
    narrow, wide = (
        get_effect(result, "probe", 4).gains for result in (single_result, multiple_result)
    )
    assert wide.auc.low < narrow.auc.low < narrow.auc.value == wide.auc.value
    parts = single_result.table.filter(strength=4).partition_by("draw")
    steered_auc, *random_aucs = (roc_auc_score(part["label"], part["margin"]) for part in parts)
    unsteered_auc = roc_auc_score(parts[0]["label"], parts[0]["unsteered_margin"])
    assert narrow.auc.value == pytest.approx(steered_auc - unsteered_auc)
    assert narrow.auc_over_random.value == pytest.approx(steered_auc - max(random_aucs))


def test_directions_depend_on_training_labels_only(run_steering):
    def collect_digests(rows):
        backend = SyntheticBackend(lambda state: state @ (NOISE + TRUTH / 4))
        result = run_steering(backend, [*CONSTANT_DIRECTIONS, "kappa"], [1], rows[:120], random=1)
        return result, {request.steering.digest for request in backend.requests if request.steering}

    result, digests = collect_digests(ROWS)
    held_out_groups = {int(group) for group in result.table["group"]}
    assert result.table["id"].n_unique() == 4 * len(held_out_groups) == 60

    def relabel_rows(is_held_out):
        return [
            row | {"label": index // 2 % 2}
            if (row["group"] in held_out_groups) == is_held_out
            else row
            for index, row in enumerate(ROWS)
        ]

    assert collect_digests(relabel_rows(True))[1] == digests
    assert collect_digests(relabel_rows(False))[1] != digests


def test_edits_match_published_definitions(run_steering):
    backend = SyntheticBackend(lambda state: state @ NOISE)
    result = run_steering(backend, "mean_difference,heads", [3], random=1)
    training = [
        backend._compute_output(request).arrays for request in backend.requests if request.captures
    ]
    labels = np.array(
        [parse_claim_index(request) % 2 for request in backend.requests if request.captures],
        dtype=bool,
    )
    states = np.array([arrays["last_input"][1] for arrays in training])
    head = np.array([np.split(arrays["heads"][0], HEAD_COUNT)[2] for arrays in training])
    edits = [
        edit
        for steering_spec in dict.fromkeys(request.steering for request in backend.requests)
        if steering_spec
        for edit in steering_spec.edits
    ]
    state_vector, head_vector, *random_vectors = (
        edit.write * edit.bias for edit in edits if edit.bias
    )

    def compute_unit_mean_difference(rows):
        difference = rows[labels].mean(0) - rows[~labels].mean(0)
        return difference / np.linalg.norm(difference)

    spread = np.sqrt(np.mean(np.sum((states - states.mean(0)) ** 2, axis=1)))
    assert state_vector == pytest.approx(
        3 * spread * compute_unit_mean_difference(states), abs=1e-5
    )
    expected = np.zeros((HEAD_COUNT, HIDDEN_SIZE // HEAD_COUNT))
    expected[2] = (
        3 * (head @ compute_unit_mean_difference(head)).std() * compute_unit_mean_difference(head)
    )
    assert head_vector == pytest.approx(expected.ravel(), abs=1e-5)
    assert result.heads == [(0, 2)]
    assert np.linalg.norm(random_vectors[0]) == pytest.approx(3 * result.unit) == 3 * spread
    assert np.linalg.norm(random_vectors[1].reshape(HEAD_COUNT, -1), axis=1) == pytest.approx(
        np.linalg.norm(expected, axis=1), abs=1e-5
    )


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 99), st.floats(1, 50), st.sampled_from([-1, 1]))
def test_kappa_changes_only_prediction_coordinate(seed, magnitude, sign):
    rng = np.random.default_rng(seed)
    state, label_weights, prediction = rng.standard_normal((3, HIDDEN_SIZE))
    prediction /= np.linalg.norm(prediction)
    kappa = Direction(
        (ActivationEdit("state", 1, prediction, label_weights, 0.3),),
        overwritten_probe=(prediction, -2.0),
    )

    def compute_displacement(direction, strength):
        [edit] = direction.to_steering(strength).edits
        return edit.write * (edit.bias + state @ edit.read)

    displacement = compute_displacement(kappa, sign * magnitude)
    assert (state + displacement) @ prediction - 2 == pytest.approx(
        sign * magnitude * (state @ label_weights + 0.3)
    )
    assert displacement == pytest.approx((displacement @ prediction) * prediction)
    random_displacement = compute_displacement(kappa.sample_random_control(rng), sign * magnitude)
    assert np.linalg.norm(random_displacement) == pytest.approx(np.linalg.norm(displacement))
    assert not compute_displacement(kappa, 0).any()


def test_steer_skips_unavailable_directions_and_raises_when_none_remain(run_steering):
    backend = SyntheticBackend(lambda _: 1.0, readout=None)
    result = run_steering(backend, "probe,readout,kappa", [1], ROWS[:80])
    assert [*result.skipped] == ["readout", "kappa"]
    assert {effect.direction for effect in result.effects} == {"probe", "random"}
    assert "&lt;svg" in result._repr_html_()
    with expect_error("readout", parameter="directions"):
        run_steering(backend, "readout", [1], ROWS[:80])


def test_steer_resumes_after_interruption(run_steering, tmp_path):
    uninterrupted_backend, backend = (
        SyntheticBackend(compute_saturated_margin),
        SyntheticBackend(compute_saturated_margin),
    )
    arguments = ("probe,heads,kappa", [4], ROWS[:80])
    expected = run_steering(uninterrupted_backend, *arguments)
    backend.max_request_count = 200
    with pytest.raises(KeyboardInterrupt):
        run_steering(backend, *arguments, out=tmp_path)
    backend.max_request_count = None
    assert run_steering(backend, *arguments, out=tmp_path).to_dict() == expected.to_dict()
    assert len(backend.requests) == len(uninterrupted_backend.requests)
    assert pl.read_parquet(tmp_path / "trials.parquet").equals(expected.table)


def test_steer_prints_cost_before_inference(run_steering, capsys):
    backend = SyntheticBackend(compute_saturated_margin)
    backend.max_request_count = 0
    with pytest.raises(KeyboardInterrupt):
        run_steering(backend, "probe", [-1, 1], progress=True)
    stderr = capsys.readouterr().err
    assert "take 400 tokens. Then 7 settings on 200 held-out trials take up to 1,400" in stderr


@pytest.mark.parametrize(
    ("options", "parameter", "expected_values"),
    [
        ({"directions": "prob"}, None, ["'prob'", "'probe'"]),
        ({"directions": []}, None, ["probe, mean_difference"]),
        ({"strengths": "1,x"}, "strengths", ["1,x"]),
        ({"strengths": [0]}, "strengths", ["[0.0]"]),
        ({"strengths": [float("nan")]}, "strengths", ["nan"]),
        ({"strengths": [1e9]}, "strengths", [1e9]),
        ({"random": 0}, "random", [0]),
        ({"strengths": range(101), "random": 100}, "limit", ["2,000,000"]),
        ({"layer": 2}, "layer", [2, "0 to 1"]),
        ({"rows": ROWS[:8]}, "group", ["2 groups"]),
        ({"strenghts": [1]}, None, ["strenghts"]),
    ],
)
def test_steer_rejects_invalid_options_before_inference(
    run_steering, options, parameter, expected_values
):
    backend = SyntheticBackend(compute_saturated_margin)
    with expect_error(*expected_values, parameter=parameter):
        run_steering(backend, **{"directions": "probe", "strengths": [1]} | options)
    assert len(backend.requests) <= 1


def test_steer_raises_when_states_are_constant_or_answers_are_improbable(run_steering):
    with expect_error("layer 0", parameter="layer"):
        run_steering(SyntheticBackend(compute_saturated_margin), "probe", [1], layer=0)
    with expect_error("0.10%", parameter="answers"):
        run_steering(
            SyntheticBackend(compute_saturated_margin, probability=lambda _: 0.001), "probe", [1]
        )
