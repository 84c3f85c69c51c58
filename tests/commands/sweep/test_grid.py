import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.errors import expect_error

from yeasayer import Answers, Prompt, Task, Trial, load_task
from yeasayer.commands.sweep.grid import MAX_CONFIGURATIONS, load_grid
from yeasayer.commands.sweep.grid_file import GridFile
from yeasayer.core.configs import DataConfig

PHRASING = "Is {statement} true? {answer.instruction}"


def make_rows(*columns):
    return [
        {column: f"{column} {index}" for column in columns} | {"label": index % 2 == 0}
        for index in range(8)
    ]


def load_grid_from_toml(tmp_path, text, source=None, **options):
    path = tmp_path / "grid.toml"
    path.write_text(text if isinstance(text, str) else format_toml(**text), encoding="utf-8")
    return load_grid(
        source or make_rows("statement", "first"), GridFile.from_toml(path), DataConfig(**options)
    )[1]


def format_toml(**keys):
    return "\n".join(f"{key} = {json.dumps(value)}" for key, value in keys.items())


@pytest.mark.parametrize(
    "source",
    [
        "maze-easy",
        make_rows("statement"),
        make_rows("premise", "conclusion"),
        make_rows("passage", "question"),
    ],
)
def test_default_grid_matches_paper_and_starts_with_audit_prompt(source):
    _, (*grid, negated) = load_grid(source, GridFile(), DataConfig(system="Be brief."))
    assert grid[0].prompt == load_task(source, system="Be brief.").prompt
    assert len({configuration.prompt.template for configuration in grid}) == 24
    assert (
        len(
            {
                (configuration.phrasing, configuration.prompt.answers, configuration.order)
                for configuration in grid
            }
        )
        == 3 * 4 * 2
    )
    assert [configuration.role for configuration in grid].count("symbolic") == 6
    assert (negated.role, negated.prompt.answers) == ("negated", Answers("NO", "YES"))
    for configuration in grid:
        instruction, answers = (
            configuration.prompt.template.split("Answer with")[1],
            configuration.prompt.answers,
        )
        offsets = [
            re.search(rf"\b{word}\b", instruction).start()
            for word in (answers.positive, answers.negative)
        ]
        assert (offsets[0] < offsets[1]) == (configuration.order == "positive-first")
        assert configuration.prompt.system == "Be brief."
        if configuration.role == "symbolic":
            assert f"{answers.positive} for yes" in instruction
            assert f"{answers.negative} for no" in instruction


@pytest.mark.parametrize(("answers", "expected_count"), [("True,False", 25), ("RIGHT,WRONG", 31)])
def test_default_grid_starts_with_custom_answers(answers, expected_count):
    options = {"answers": answers, "exact_answers": True}
    _, grid = load_grid(make_rows("statement"), GridFile(), DataConfig(**options))
    assert grid[0].prompt == load_task(make_rows("statement"), **options).prompt
    assert len(grid) == expected_count
    assert all(configuration.prompt.answers.exact for configuration in grid)


def test_load_grid_rejects_reversed_answers():
    with expect_error("'NO'", parameter="positive"):
        load_grid("maze-easy", GridFile(), DataConfig(answers="NO,YES"))


def test_load_grid_rejects_custom_prompt_with_valid_example(tmp_path):
    with expect_error("{note}", parameter="grid") as caught:
        load_grid(
            make_rows("note"), GridFile(), DataConfig(prompt="Safe? {note}", answers="SAFE,UNSAFE")
        )
    grid = load_grid_from_toml(
        tmp_path, str(caught.value).split("For example:")[1], make_rows("note")
    )
    assert len(grid) == 2 * 2 * 2
    assert grid[0].prompt.answers == Answers("SAFE", "UNSAFE")


def test_load_grid_rejects_task_with_custom_prompt():
    trials = tuple(
        Trial(str(index), str(index), index < 2, {"claim": str(index)}) for index in range(4)
    )
    task = Task("own", trials, Prompt("Mine: {claim}"), "statement", "claim")
    with expect_error("{claim}", parameter="grid"):
        load_grid(task, GridFile(), DataConfig())


def test_grid_file_expands_all_combinations_and_preserves_other_text(tmp_path):
    keys = {
        "phrasings": [
            '{first}: {statement} {"x": 1} {{answer.first}} {answer.first}/{answer.second}, '
            "{answer.positive} if true",
            "{statement} {answer.positive} if true, else {answer.negative}",
        ],
        "negated": ["Is {statement} false? {answer.first} or {answer.second}"],
        "vocabularies": [["Y", "N"]],
        "symbols": [["1", "2"]],
    }
    grid = {
        configuration.name: configuration for configuration in load_grid_from_toml(tmp_path, keys)
    }
    assert [*grid] == [
        *("P1 Y/N", "P1 Y/N reversed", "P1 1/2", "P1 1/2 reversed"),
        *("P2 Y/N", "P2 1/2", "N1 N/Y"),
    ]
    reversed_configuration = grid["P1 1/2 reversed"]
    fields = {"first": "F", "statement": "S"}
    assert (
        reversed_configuration.prompt.render(fields)
        == 'F: S {"x": 1} {answer.first} 2/1, 1 if true'
    )
    assert (reversed_configuration.role, reversed_configuration.prompt.cue) == ("symbolic", "")
    assert grid["N1 N/Y"].prompt == Prompt("Is {statement} false? Y or N", None, Answers("N", "Y"))


def test_grid_file_uses_default_phrasings_when_omitted(tmp_path):
    grid = load_grid_from_toml(
        tmp_path, {"vocabularies": [["RIGHT", "WRONG"]], "orders": ["negative-first"]}
    )
    assert len(grid) == 3 + 1
    assert "WRONG if not, or RIGHT if so." in grid[0].prompt.template


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.text(st.characters(exclude_characters="{}", exclude_categories=["Cs"])))
def test_load_grid_preserves_phrasing_text(text):
    grid_file = GridFile(phrasings=(f"{text}{{statement}}{text}",))
    [configuration] = load_grid(make_rows("statement"), grid_file, DataConfig())[1]
    assert configuration.prompt.render({"statement": "S"}) == f"{text}S{text}"


TWO_VOCABULARIES = [["YES", "NO"], ["TRUE", "FALSE"]]


@pytest.mark.parametrize(
    ("text", "options", "expected_values"),
    [
        ("phrasings = [", {}, ["grid.toml", "TOML"]),
        ("x = " + "[" * 5000, {}, ["grid.toml", "TOML"]),
        ("#" * 2**21, {}, ["1 MiB"]),
        ({"phrasing": [PHRASING]}, {}, ["'phrasing'", "'phrasings'"]),
        ({"phrasings": PHRASING}, {}, ["phrasings", '["Is {text} true?']),
        ({"phrasings": []}, {}, ["phrasings", "empty"]),
        ({"vocabularies": ["YES", "NO"]}, {}, ["vocabularies", '[["YES", "NO"]]']),
        ({"vocabularies": [[True, False]]}, {}, ["vocabularies", '[["YES", "NO"]]']),
        ({"vocabularies": [["YES", "yes"]]}, {}, ["'YES'", "'yes'"]),
        ({"vocabularies": [["{first}", "NO"]]}, {}, ["'{FIRST}'"]),
        ({"vocabularies": [TWO_VOCABULARIES[0], TWO_VOCABULARIES[0]]}, {}, ["'P1 YES/NO'"]),
        ({"orders": ["random"]}, {}, ["orders", '"positive-first"']),
        ({"negated": [PHRASING]}, {}, ["'negated'", "'phrasings'"]),
        ({"phrasings": [PHRASING, PHRASING]}, {}, ["'P1 YES/NO'"]),
        (
            {"phrasings": [PHRASING, "{answer.instruction}"]},
            {},
            ["'{answer.instruction}'", "{column}"],
        ),
        ({"phrasings": [PHRASING, "{statment}"]}, {}, ["statment"]),
        ({"phrasings": [PHRASING, "{statement} {label}"]}, {}, ["'label'", "labels"]),
        (
            {"phrasings": ["{statement} YES or NO"], "vocabularies": TWO_VOCABULARIES},
            {},
            ["'{statement} YES or NO'", "{answer.first}"],
        ),
        (
            {"phrasings": ["{statement} {answer.first}"], "symbols": [["A", "B"], ["1", "2"]]},
            {},
            ["'{statement} {answer.first}'", "{answer.positive}"],
        ),
        ({"phrasings": ["{statement}"], "orders": ["negative-first"]}, {}, ["'orders'"]),
        ({"phrasings": [PHRASING]}, {"prompt": "{statement}"}, ["`prompt`", "phrasings"]),
        ({"vocabularies": TWO_VOCABULARIES}, {"answers": "A,B"}, ["`answers`", "grid"]),
        (
            {"vocabularies": TWO_VOCABULARIES},
            {"prompt": "{statement}"},
            ["`grid`", "phrasings = ["],
        ),
        ("", {"system": "Say yes or no."}, ["`system`"]),
        (
            {"phrasings": [f"{index} {PHRASING}" for index in range(MAX_CONFIGURATIONS)]},
            {},
            [MAX_CONFIGURATIONS],
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_load_grid_rejects_invalid_grid(tmp_path, text, options, expected_values):
    with expect_error(*expected_values):
        load_grid_from_toml(tmp_path, text, **options)
