import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler
from support.errors import expect_error
from support.synthetic import (
    make_balanced_labels,
    make_synthetic_outputs,
    make_synthetic_states,
    make_synthetic_task,
)
from support.tiny_models import make_answering_model, save_tiny_model

import yeasayer
from yeasayer.commands.compare.analysis.leakage import compute_unseen_mask
from yeasayer.commands.compare.analysis.linear_map import RIDGE_PENALTY, predict_mapped_scores
from yeasayer.core.collection import Collection, InferenceSettings

LABELS, SIGNS, GROUPS = make_balanced_labels(50, 8)


def make_states(seed, signal=SIGNS, **shape):
    return make_synthetic_states(signal, np.random.default_rng(seed), **shape)


def run_audit(hidden_states, model="one", texts="claim {}", labels=LABELS):
    claims = (
        [texts.format(index) for index in range(len(labels))] if isinstance(texts, str) else texts
    )
    task = make_synthetic_task(labels, GROUPS, candidate=claims)
    setup = InferenceSettings(source={"model": model, "revision": model})
    return yeasayer.analyze(
        Collection(
            task,
            make_synthetic_outputs(np.sin(np.arange(len(labels))), states=hidden_states),
            setup,
        ),
        progress=False,
    )


def evaluate_transfer(source, target):
    [transfer] = yeasayer.compare([source, target], transfer=True, progress=False).transfer
    return transfer


@pytest.fixture(name="source_audit", scope="module")
def run_source_audit():
    return run_audit(make_states(0))


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.integers(0, 1000), st.sampled_from([3, 60]))
def test_predict_mapped_scores_matches_mapping_all_dimensions_then_probing(seed, hidden_size):
    rng = np.random.default_rng(seed)
    target_states, source_states = (
        rng.normal(5, 3, size=(40, hidden_size)),
        rng.normal(size=(40, 7)),
    )
    weights, train_mask = rng.normal(size=7), np.arange(40) >= 10
    scaled = StandardScaler().fit(target_states[train_mask]).transform(target_states)
    reference = Ridge(RIDGE_PENALTY * hidden_size).fit(
        scaled[train_mask], source_states[train_mask]
    )
    expected = reference.predict(scaled[~train_mask]) @ weights + 2
    assert predict_mapped_scores(
        target_states, source_states @ weights + 2, train_mask
    ) == pytest.approx(expected)


def test_transfer_succeeds_only_when_tasks_share_direction(source_audit):
    same_direction = evaluate_transfer(source_audit, run_audit(make_states(1), texts="other {}"))
    assert (same_direction.between, same_direction.left_out, same_direction.site.layer) == (
        "tasks",
        0,
        1,
    )
    assert same_direction.gap.low < 0 < same_direction.gap.high
    assert same_direction.transferred_auc.is_above(0.85)
    other_direction = evaluate_transfer(
        source_audit, run_audit(np.roll(make_states(1), 3, axis=2), texts="other {}")
    )
    assert other_direction.own_auc.is_above(0.85)
    assert other_direction.transferred_auc.is_below(0.65)


def test_transfer_excludes_groups_that_share_text_with_source(source_audit):
    texts = [
        f"CLAIM {index}" if index in (0, 9) else f"other {index}" for index in range(len(SIGNS))
    ]
    assert evaluate_transfer(source_audit, run_audit(make_states(1), texts=texts)).left_out == 16


def test_unseen_mask_compares_subjects_and_ignores_constant_columns():
    def make_task(contexts, candidates, groups=range(3)):
        return make_synthetic_task([1, 0, 1], [*groups], context=contexts, candidate=candidates)

    source_task = make_task(
        ["up 1", "up 2", "of gale"], ["(0, 1)", "(0, 2)", "x"], ["1", "2", "ale"]
    )
    target_task = make_task(["up 2", "left 1", "a gale"], ["y", "(0, 1)", "z"], ["0", "1", "ale"])
    assert compute_unseen_mask(source_task, target_task).tolist() == [False, True, False]
    rubrics = make_task(["rubric"] * 3, "abc"), make_task(["rubric"] * 3, "cde")
    assert compute_unseen_mask(*rubrics).tolist() == [False, True, True]


def test_transfer_scores_held_out_groups_when_only_prompt_differs():
    noise_states = np.random.default_rng(2).normal(size=(len(SIGNS), 1, 300))
    transfer = evaluate_transfer(run_audit(noise_states), run_audit(noise_states + 5))
    assert transfer.between == "prompts"
    assert transfer.transferred_auc.low < 0.5 < transfer.transferred_auc.high


def test_transfer_maps_between_sizes_when_models_share_only_label(source_audit):
    transfer = evaluate_transfer(
        source_audit, run_audit(np.roll(make_states(3, layers=5, dimensions=12), 4, 2), "two")
    )
    assert transfer.between == "models"
    assert transfer.transferred_auc.is_above(0.85)
    assert transfer.mismatched_auc.is_above(0.85)
    assert transfer.first_layer_auc.low < 0.5 < transfer.first_layer_auc.high


def test_transfer_is_at_chance_when_target_states_lack_label(source_audit):
    transfer = evaluate_transfer(
        source_audit, run_audit(make_states(4, 0 * SIGNS, dimensions=200), "two")
    )
    assert transfer.transferred_auc.low < 0.5 < transfer.transferred_auc.high


def test_transfer_raises_when_model_and_trials_both_differ(source_audit):
    with expect_error("another model", "same trials"):
        evaluate_transfer(source_audit, run_audit(make_states(1), "two", "other {}"))


def test_compare_transfers_between_run_directories_and_notes_missing_probe(tmp_path):
    rows = [
        {"statement": f"{index} is {'odd' if index % 2 else 'even'}", "label": index % 2}
        for index in range(90)
    ]
    first_model, second_model = (
        save_tiny_model(tmp_path / f"model{seed}", make_answering_model(seed)) for seed in range(2)
    )
    options = {"answers": "Yes,No", "max_new_tokens": 0, "controls": False, "progress": False}
    yeasayer.audit(first_model, rows[:45], out=tmp_path / "a", **options)
    yeasayer.audit(second_model, rows[:45], out=tmp_path / "b", **options)
    yeasayer.audit(first_model, rows[45:], out=tmp_path / "c", **options)
    yeasayer.audit(first_model, rows[:45], out=tmp_path / "d", states=False, **options)
    run_directories = [tmp_path / name for name in "abcd"]
    result = yeasayer.compare(run_directories, transfer=True, out=tmp_path / "out", progress=False)
    assert [transfer.between for transfer in result.transfer] == ["models", "tasks"]
    assert result.lined_up == []
    assert "d has no probe" in result.notes[0]
    assert "mismatched pairs" in str(result)
