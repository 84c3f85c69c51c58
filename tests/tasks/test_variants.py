import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support.errors import expect_error

from yeasayer.stats.folds import Folds, encode_groups
from yeasayer.tasks.facts import build_facts_task
from yeasayer.tasks.logic import build_logic_task
from yeasayer.tasks.variants import remove_contexts, select_few_shot_examples, shuffle_contexts

LOGIC, FACTS = build_logic_task(), build_facts_task()


def test_candidate_only_prompt_has_no_premises():
    for trial, control_trial in zip(LOGIC.trials, remove_contexts(LOGIC).trials, strict=True):
        prompt = LOGIC.prompt.render(control_trial.fields)
        assert trial.fields["candidate"] in prompt
        assert "1. " not in prompt


def test_shuffled_contexts_stay_in_fold_and_form_no_original_trial():
    folds = Folds.from_groups(
        encode_groups([trial.group for trial in LOGIC.trials]), 0
    ).outer.tolist()
    shuffled = shuffle_contexts(LOGIC, folds, seed=0)
    before, after = LOGIC.get_column("context"), shuffled.get_column("context")
    assert set(zip(folds, after, strict=True)) == set(zip(folds, before, strict=True))
    original_pairs = set(zip(before, LOGIC.get_claims(), strict=True))
    assert original_pairs.isdisjoint(zip(after, shuffled.get_claims(), strict=True))


def test_shuffle_returns_none_when_fold_has_one_context():
    assert shuffle_contexts(LOGIC, (np.arange(1200) // 2).tolist(), seed=0) is None


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.integers(1, 40), st.integers(0, 99))
def test_examples_are_balanced_and_their_groups_are_excluded(count, seed):
    examples, remaining_task = select_few_shot_examples(FACTS, count, seed)
    assert len(examples) == count
    assert sum(trial.label for trial in examples) == (count + 1) // 2
    example_groups = {trial.group for trial in examples}
    assert remaining_task.trials == tuple(
        trial for trial in FACTS.trials if trial.group not in example_groups
    )


def test_example_selection_raises_when_count_is_too_large():
    with expect_error(parameter="shots"):
        select_few_shot_examples(FACTS, 1000, 0)
