import errno
import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.errors import expect_error
from support.flow_corpus import (
    BAKERY_STEPS,
    CHAIN_FORMULAS,
    CORPUS,
    HARBOR_STEPS,
    make_structure_records,
    write_corpus,
)

from yeasayer.core.errors import InputError, ResourceError
from yeasayer.tasks.reasoning_flow import build_reasoning_flow_task
from yeasayer.tasks.reasoning_flow import corpus as corpus_module
from yeasayer.tasks.reasoning_flow.formulas import Proof
from yeasayer.tasks.reasoning_flow.steps import clean_conclusion, clean_premise, parse_step

PROOF_METALANGUAGE = re.compile(r"\[\d|[∀∃∧∨¬]|\b(?:therefore|thus|hence|consequently)\b", re.I)


def test_prompt_contains_premises_and_no_derived_step(tmp_path):
    task = build_reasoning_flow_task(corpus=write_corpus(tmp_path))
    assert task.prompt.render(task.trials[0].fields) == (
        "Premises:\n"
        "1. If the tide turns, then the bridge is raised.\n"
        "2. The tide turns.\n"
        "3. For every sailor x, if x pays the toll, then x receives a berth.\n"
        "4. Mina pays the toll.\n\n"
        "Candidate conclusion: The bridge is raised and Mina receives a berth.\n\n"
        "Does this conclusion follow from the premises by logical deduction? "
        "Answer with exactly one word: YES or NO."
    )


def test_conclusions_are_cleaned_and_grouped_by_structure(tmp_path):
    task = build_reasoning_flow_task(corpus=write_corpus(tmp_path))
    assert [(trial.group, trial.fields["candidate"]) for trial in task.trials if trial.label] == [
        ("both", "The bridge is raised and Mina receives a berth."),
        ("both", "The loaves rise, and apprentice a earns a badge."),
        ("some", "There exists a sailor who receives a berth."),
        ("some", "At least one apprentice earns a badge."),
    ]
    assert all((trial.family is None) == trial.label for trial in task.trials)
    assert len({trial.id for trial in task.trials}) == len(task.trials)
    assert (
        "9 foils from 4 conclusions: 4 negation, 2 quantifier, 2 role_swap, 1 entity_swap"
        in task.notes[1]
    )


def test_foil_choice_is_determined_by_seed(tmp_path):
    path = write_corpus(tmp_path)
    tasks = [build_reasoning_flow_task(corpus=path, seed=seed) for seed in (*range(6), 0)]
    assert tasks[0] == tasks[-1]
    assert len({tuple(task.get_column("candidate")) for task in tasks}) > 1
    assert len({tuple(trial.id for trial in task.trials) for task in tasks}) == 1


@pytest.mark.parametrize(
    ("keep_invalid", "expected_action"), [(False, "is left out"), (True, "is kept")]
)
def test_invalid_structure_is_included_only_when_keep_invalid(
    tmp_path, keep_invalid, expected_action
):
    task = build_reasoning_flow_task(corpus=write_corpus(tmp_path), keep_invalid=keep_invalid)
    assert any(trial.group == "witness" for trial in task.trials) == keep_invalid
    assert f"'witness' (1 records) {expected_action}" in task.notes[0]


@pytest.mark.parametrize(
    ("index", "steps", "reason"),
    [
        (1, [], "do not match"),
        (1, ["Therefore, the oven is hot."], "derived step"),
        (0, ["The oven is hot."], "form of its formula"),
        (0, ["If the oven is hot, then the loaves usually rise."], "only typically"),
        (1, ["Assume the oven is hot."], "talks about the proof"),
        (5, ["Therefore, approve the loaves."], "a command"),
        (5, ["There is a baker who either rests or the loaves rise."], "ungrammatical"),
    ],
)
def test_invalid_record_is_skipped_and_counted(tmp_path, index, steps, reason):
    invalid_steps = [*BAKERY_STEPS, "The loaves rise."]
    invalid_steps[index : index + 1] = steps
    valid_steps = [*HARBOR_STEPS, "The bridge is raised."]
    corpus = {
        "s": make_structure_records(
            [*CHAIN_FORMULAS, "B (from [3])"], sound=valid_steps, doubtful=invalid_steps
        )
    }
    task = build_reasoning_flow_task(corpus=write_corpus(tmp_path, corpus))
    assert set(task.get_column("domain")) == {"sound"}
    assert re.fullmatch(f"English records skipped: 1 where .*{reason}.*", task.notes[0])


@pytest.mark.parametrize(
    ("line", "sentence"),
    [
        ("[2] Thus, a owes rent.", "a owes rent."),
        ("[2] Thus, a's rent is due.", "a's rent is due."),
        ("[2] Thus, a flood occurs.", "A flood occurs."),
        ("[2] Thus, pH falls.", "pH falls."),
        ("[2] By [1], brine (NaCl) forms (J(a)).", "Brine (NaCl) forms."),
    ],
)
def test_clean_conclusion_preserves_case_of_names(line, sentence):
    assert clean_conclusion(parse_step(line, 2), "J(a)") == sentence


@pytest.mark.parametrize(
    ("content", "expected_detail"),
    [
        (b"", "JSON: Expecting value"),
        (b"\xff\xfe\xfd", "JSON: 'utf-16-le'"),
        (b"[" * 100_000, "JSON: "),
        (b"[1]", "top level"),
        (b'{"s": [{"steps": "A"}]}', "'s', '0', 'steps'"),
        (b"{}", "English proof"),
        (b'{"s": [{"lang": "en", "steps": []}]}', "symbolic proof"),
        (None, os.strerror(errno.ENOENT)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_corpus_raises_when_file_is_invalid(tmp_path, content, expected_detail):
    path = tmp_path / "corpus.json"
    if content is not None:
        path.write_bytes(content)
    with expect_error(path, expected_detail):
        build_reasoning_flow_task(corpus=path)


def test_corpus_raises_when_file_exceeds_size_limit(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(corpus_module.MAX_CORPUS_MB * 10**6 + 1)
    with expect_error("huge.json", "50 MB"):
        build_reasoning_flow_task(corpus=tmp_path / "huge.json")


def test_task_raises_when_corpus_yields_no_foils(tmp_path):
    corpus = {
        "s": make_structure_records(
            [*CHAIN_FORMULAS, "B∨A (from [3])"], s=[*HARBOR_STEPS, "It is up or it turns."]
        )
    }
    with expect_error("1 proofs", parameter="corpus"):
        build_reasoning_flow_task(corpus=write_corpus(tmp_path, corpus))


def test_corpus_defaults_to_hub_and_raises_resource_error_when_download_fails(
    tmp_path, monkeypatch
):
    hub = {("MasterZhou/Reasoning-Flow", "data.json", "dataset"): write_corpus(tmp_path, CORPUS)}
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda name, file, repo_type: hub[name, file, repo_type]
    )
    assert build_reasoning_flow_task() == build_reasoning_flow_task(corpus=tmp_path / "corpus.json")
    hub.clear()
    with expect_error(
        "MasterZhou/Reasoning-Flow", "all_final_data.json", error_class=ResourceError
    ):
        build_reasoning_flow_task()


LINE_FRAGMENTS = st.sampled_from(
    [
        *"()[],.—∧∀→ aAx1",
        "[1]",
        " (from [1] and [2])",
        "By [1], ",
        "Therefore, ",
        "So ",
        "If ",
        "is",
    ]
)
LINES = st.lists(LINE_FRAGMENTS | st.text(max_size=3), max_size=20).map("".join)


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.sampled_from(["", "[1] ", "[1] ", "[1] "]), LINES, st.sampled_from(["A", "A→B"]))
def test_step_yields_clean_sentence_or_input_error(label, body, formula):
    for clean_step in (clean_premise, clean_conclusion):
        with suppress(InputError):
            sentence = clean_step(parse_step(label + body, 1), formula)
            assert sentence.endswith((".", ".”", '."'))
            assert "\n" not in sentence
            assert not PROOF_METALANGUAGE.search(sentence)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text("AB()∧∨→", min_size=1, max_size=14))
def test_conjuncts_preserve_all_atoms(formula):
    with suppress(InputError):
        parts = Proof.from_lines(["[1] A", f"[2] {formula} (from [1])"]).conjuncts
        assert re.findall("[AB]", "".join(parts)) == re.findall("[AB]", formula)


@pytest.mark.skipif("YEASAYER_DATA" not in os.environ, reason="needs the public corpus")
def test_public_corpus_yields_all_foil_families():
    task = build_reasoning_flow_task(
        corpus=Path(os.environ["YEASAYER_DATA"]) / "reasoning-flow.json"
    )
    families = Counter(trial.family for trial in task.trials if not trial.label)
    assert families.total() >= 450
    assert len(families) == 4
    assert len({trial.group for trial in task.trials}) == 29
    assert "'logicT'" in task.notes[0]
    prompts = [task.prompt.render(trial.fields) for trial in task.trials]
    assert len(set(prompts)) == len(prompts)
    assert not any(PROOF_METALANGUAGE.search(prompt) for prompt in prompts)
