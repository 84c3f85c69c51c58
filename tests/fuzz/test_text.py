"""Fuzz the parsers of prompt templates, answers, replies, grids and proof steps."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support.flow_corpus import CORPUS, HARBOR_STEPS, make_structure_records, write_corpus
from support.fuzzing import (
    allow_input_error,
    encode_text,
    fuzz_settings,
    mutate_json,
    splice_randomly,
    texts,
)

from yeasayer import load_task
from yeasayer.commands.sweep.grid import load_grid
from yeasayer.commands.sweep.grid_file import GridFile
from yeasayer.core.answers import Answers
from yeasayer.core.configs import DataConfig
from yeasayer.core.prompt import Prompt
from yeasayer.tasks.exported import build_export_table
from yeasayer.tasks.label_meanings import normalize_label

ROWS = [{"claim": f"{{c}} {index}", "my note": "x", "label": index % 2} for index in range(4)]
TEMPLATE = 'Is {claim} true, given {my note}? Reply as in {"a": {{claim}}}.'
GRID = {
    "phrasings": ["{claim}? {answer.instruction}", "{answer.positive} if so: {claim}"],
    "negated": ["Is {claim} false? {answer.first} or {answer.second}"],
    "vocabularies": [["YES", "NO"], ["TRUE", "FALSE"]],
    "symbols": [["B", "A"]],
    "orders": ["positive-first", "negative-first"],
}
PROOF_FRAGMENTS = texts | st.sampled_from(
    [
        *("∧", "∨", "→", "¬", "∀x", "∃x", "()", "(a)", "A", "[2]", " (from [1])", "Thus, ", "If "),
        *(" and ", ", and ", ", ", " and  and ", " is ", " has ", " can ", "some ", "someone "),
        *("there is a ", " who ", "the ", "a ", " pays ", " receives ", "at least one ", " (A)"),
    ]
)


@pytest.fixture(name="directory", scope="module")
def make_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed")


def render_and_export(task):
    """Render every prompt and export the trials, as the commands do."""
    for trial in task.trials:
        (
            task.prompt.render(trial.fields) + (task.prompt.render_system(trial.fields) or "")
        ).encode()
    build_export_table(task)


@fuzz_settings
@given(splice_randomly(TEMPLATE) | texts, st.none() | splice_randomly("Mind {my note}."))
@example("{claim} \udce9", None)
def test_load_task_handles_fuzzed_templates(template, system):
    with allow_input_error():
        render_and_export(load_task(ROWS, prompt=template, system=system))


@fuzz_settings
@given(
    splice_randomly("YES,NO") | st.tuples(texts, texts),
    splice_randomly("Well, **yes**. Not no.") | texts,
)
def test_answers_handle_fuzzed_pairs_and_replies(pair, reply):
    with allow_input_error():
        answers = Answers.from_pair(pair)
        assert answers.parse(reply) is not None or not answers.is_settled(reply)
        assert all(answers.get_surface_forms(True) + answers.get_surface_forms(False))
        render_and_export(load_task(ROWS, answers=pair, prompt="{claim}"))


@pytest.mark.parametrize("unit", ["{a", "{{a ", " ", "*", "not no ", "no-", "0."])
def test_text_parsers_finish_on_repetitive_input(unit):
    long_text = unit * (60_000 // len(unit)) + "x"
    with allow_input_error():
        assert Prompt(long_text).render({}) == long_text
        for answers in (Answers(), Answers("B", "A"), Answers("1", "0"), Answers("*", "_")):
            answers.parse(long_text)
            answers.parse(f"x no{long_text}")
        normalize_label(long_text)
        Answers(long_text, "no").parse(long_text)


def format_toml(grid):
    pairs = grid.items() if isinstance(grid, dict) else ()
    return "\n".join(f"{json.dumps(key)} = {json.dumps(value)}" for key, value in pairs)


@fuzz_settings
@given(mutate_json(GRID).map(format_toml) | splice_randomly(format_toml(GRID)) | texts)
def test_load_grid_handles_fuzzed_files(directory, text):
    (path := directory / "grid.toml").write_bytes(encode_text(text))
    with allow_input_error():
        task, grid = load_grid(ROWS, GridFile.from_toml(path), DataConfig())
        for configuration in grid:
            configuration.prompt.render(task.trials[0].fields).encode()


@st.composite
def edit_corpus_steps(draw):
    """Corrupt proof steps, most often the last, because it determines the foils."""
    corpus = json.loads(json.dumps(CORPUS))
    for _ in range(draw(st.integers(1, 3))):
        steps = draw(st.sampled_from(corpus["both"][:3] + corpus["some"]))["steps"]
        step_index = draw(st.sampled_from([-1, -1, -1, 0, 1, 3, 4]))
        steps[step_index] = steps[step_index][:4] + draw(
            splice_randomly(steps[step_index][4:], PROOF_FRAGMENTS)
        )
    return corpus


@fuzz_settings
@given(edit_corpus_steps() | mutate_json(CORPUS, PROOF_FRAGMENTS))
@example(json.loads(json.dumps(CORPUS).replace("tide", "\\ud83d")))
def test_load_task_handles_fuzzed_corpora(directory, corpus):
    with allow_input_error():
        render_and_export(load_task("reasoning-flow", corpus=write_corpus(directory, corpus)))


@pytest.mark.parametrize("unit", ["(", " (a", " ((a)", "who either ", "is both a b and ", "[1], "])
def test_load_task_finishes_on_longest_proof_steps(directory, unit):
    long_text = unit * (980 // len(unit))
    corpus = {
        "s": make_structure_records(
            ["A", f"{'(' * 480}A{')' * 480} (from [1])"], a=[HARBOR_STEPS[1], long_text]
        )
    }
    with allow_input_error():
        load_task("reasoning-flow", corpus=write_corpus(directory, CORPUS | corpus))


def test_load_task_builds_foils_for_largest_proof(directory):
    premises = [", ".join(["Alice plays"] * 75)] * 99
    conclusion = ", ".join(["the robot runs"] * 50)
    formulas = [*"A" * 99, f"{'∧'.join('A' * 50)} (from [1])"]
    corpus = {"s": make_structure_records(formulas, a=[*premises, conclusion])}
    task = None
    with allow_input_error():
        task = load_task("reasoning-flow", corpus=write_corpus(directory, corpus))
    assert "entity_swap" in {trial.family for trial in task.trials}
