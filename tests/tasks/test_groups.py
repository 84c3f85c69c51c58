from itertools import combinations, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st
from support.errors import expect_error

from yeasayer import load_task


def load_groups(rows, **options):
    return [trial.group for trial in load_task(rows, labelled=False, **options).trials]


def test_groups_default_to_context_or_text_when_no_group_column():
    rows = [{"passage": passage, "question": question} for passage, question in ("ax", "ay", "bx")]
    assert load_groups(rows) == ["1", "1", "3"]
    assert load_groups(rows, prompt="{question}") == ["1", "2", "1"]
    assert load_groups(rows[:2]) == ["1", "2"]


@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("abcdefg"), st.integers(0, 9)), min_size=1, max_size=12))
def test_groups_are_merged_when_duplicates_link_them(pairs):
    expected = [{row} for row in range(len(pairs))]
    for first, second in combinations(range(len(pairs)), 2):
        if pairs[first][0] == pairs[second][0] or pairs[first][1] == pairs[second][1]:
            merged = expected[first] | expected[second]
            expected = [
                merged if row in merged else members for row, members in enumerate(expected)
            ]
    groups = load_groups([{"group": group, "claim": text} for group, text in pairs])
    assert [
        {row for row, name in enumerate(groups) if name == group_name} for group_name in groups
    ] == expected


def test_conflicting_duplicates_get_note_and_same_group():
    cells = [("A  b.", 1, "x"), ("C.", 0, "y"), ("A b. ", 0, "z")]
    task = load_task(
        [{"claim": claim, "label": label, "group": group} for claim, label, group in cells]
    )
    assert [trial.group for trial in task.trials] == ["x", "y", "x"]
    assert any("row 1" in note for note in task.notes)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.integers(0, 11), min_size=1, max_size=40), st.integers(0, 5))
def test_limit_keeps_whole_groups_in_order_and_samples_are_nested(groups, seed):
    rows = [{"claim": index, "group": group} for index, group in enumerate(groups)]
    full_task = load_task(rows, labelled=False)
    samples = []
    max_group_size = max(map(groups.count, groups))
    for limit in (max_group_size + surplus for surplus in (0, 3, 10, 25)):
        trials = load_task(rows, labelled=False, limit=limit, seed=seed).trials
        sampled_groups = {trial.group for trial in trials}
        assert list(trials) == [
            trial for trial in full_task.trials if trial.group in sampled_groups
        ]
        assert len(trials) <= limit
        assert load_task(full_task, labelled=False, limit=limit, seed=seed).trials == trials
        samples.append(sampled_groups)
    assert all(smaller <= larger for smaller, larger in pairwise(samples))


def test_limit_raises_when_first_group_exceeds_it():
    rows = [{"claim": index, "label": index % 2, "group": index // 50} for index in range(100)]
    with expect_error(50, parameter="limit"):
        load_task(rows, limit=49)


def test_sample_depends_on_seed_and_not_on_row_order():
    rows = [{"claim": index, "group": index // 2} for index in range(100)]
    assert set(load_groups(rows, limit=20)) == set(load_groups(rows[::-1], limit=20))
    assert load_groups(rows, limit=20) != load_groups(rows, limit=20, seed=1)
