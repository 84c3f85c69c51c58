import tomllib
from collections import Counter
from importlib.resources import files

from hypothesis import given, settings
from hypothesis import strategies as st

from yeasayer.tasks.facts import build_facts_task

RELATIONS = tomllib.loads((files("yeasayer.tasks.facts") / "relations.toml").read_text("utf-8"))


def test_relations_are_one_to_one():
    for relation in RELATIONS.values():
        assert len(set(relation["facts"].values())) == len(relation["facts"])


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.integers(0, 2**32))
def test_facts_labels_match_relations_and_word_counts_are_balanced(seed):
    task = build_facts_task(seed=seed)
    true_statements = {
        relation["sentence"].format(*fact)
        for relation in RELATIONS.values()
        for fact in relation["facts"].items()
    }
    word_counts = {True: Counter(), False: Counter()}
    for trial in task.trials:
        text = trial.fields["candidate"]
        assert trial.label == (text in true_statements)
        word_counts[trial.label].update((trial.group, trial.family, word) for word in text.split())

    assert word_counts[True] == word_counts[False]
    assert 600 <= len(task.trials) <= 660
    assert (
        len({trial.id for trial in task.trials})
        == len(set(task.get_column("candidate")))
        == 2 * len(true_statements)
    )
    assert len({trial.group for trial in task.trials}) > 40


def test_facts_task_is_determined_by_seed():
    assert build_facts_task(seed=1) == build_facts_task(seed=1) != build_facts_task(seed=2)


def test_facts_prompt_references_only_candidate():
    assert build_facts_task().prompt.columns == ("candidate",)
