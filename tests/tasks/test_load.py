from dataclasses import replace

import pytest
from support.errors import expect_error

from yeasayer import load_task
from yeasayer.core.answers import Answers
from yeasayer.tables.formulas import TASK_COLUMN
from yeasayer.tables.write import write_table
from yeasayer.tasks.exported import build_export_table

INSTRUCTION = "Answer with exactly one word: YES or NO."


def make_rows(*columns):
    return [
        {"label": index % 2, **{column: f"{column} {index}" for column in columns}}
        for index in range(4)
    ]


def render_first_prompt(task):
    return task.prompt.render(task.trials[0].fields)


@pytest.mark.parametrize(
    ("columns", "options", "kind", "expected"),
    [
        (["Statement"], {}, "statement", f"Is this statement true? {INSTRUCTION}\n\nStatement 0"),
        (["input"], {}, "question", f"input 0\n\n{INSTRUCTION}"),
        (
            ["question", "passage"],
            {},
            "question",
            f"passage 0\n\nQuestion: question 0\n\n{INSTRUCTION}",
        ),
        (["premises", "conclusion"], {}, "entailment", "Premises:\npremises 0\n\nCandidate"),
        (["2nd (x)"], {"candidate": "2nd (x)"}, "statement", "\n\n2nd (x) 0"),
        (["a", "b"], {"candidate": "A", "context": "b"}, "statement", "b 0\n\nStatement: a 0"),
    ],
)
def test_default_prompt_includes_only_content_columns(columns, options, kind, expected):
    task = load_task(make_rows(*columns, "explanation"), **options)
    assert task.kind == kind
    assert expected in render_first_prompt(task)
    assert "explanation" not in render_first_prompt(task)
    assert set(task.prompt.columns) == {task.candidate, task.context} - {None}


def test_prompt_file_is_used_verbatim(tmp_path):
    (tmp_path / "p.txt").write_bytes(b'{Passage}\r\n{other} {"json": 1} {{x}} \r\n')
    task = load_task(make_rows("passage", "other", "who"), prompt_file=tmp_path / "p.txt")
    assert render_first_prompt(task) == 'passage 0\nother 0 {"json": 1} {x} '
    assert (task.kind, task.prompt.cue) == ("custom", "")
    assert (task.candidate, task.context) == ("other", "Passage")
    assert load_task(make_rows("question", "a", "b"), prompt="{question} {a} {b}").candidate is None


@pytest.mark.parametrize(
    ("source", "options", "parameter", "values"),
    [
        (make_rows("notes"), {}, "candidate", ["'notes'", "'statement'"]),
        (make_rows("question", "response"), {}, "candidate", ["'question', 'response'"]),
        (make_rows("claim", "statement"), {}, "candidate", ["'statement', 'claim'"]),
        (make_rows("claim"), {"prompt": "{clam}"}, None, ["'clam'", "'claim'?"]),
        (make_rows("claim"), {"prompt": "True?"}, None, ["{column}", "'label', 'claim'"]),
        (
            make_rows("claim", "a (b)"),
            {"prompt": "{claim} {a (b)}"},
            None,
            ["'a (b)'", "underscores"],
        ),
        (
            make_rows("claim", "a"),
            {"prompt": "{claim}", "context": "a"},
            "context",
            ["'a'", "prompt"],
        ),
        (
            make_rows("claim"),
            {"prompt": "{claim}", "prompt_file": "p"},
            "prompt_file",
            ["`prompt`"],
        ),
        (
            [*make_rows("claim"), *[{"label": 1, "claim": " "}] * 2],
            {},
            "optional",
            ["'claim'", "row 5"],
        ),
        ([*make_rows("claim", "group"), {"label": 1, "claim": "x"}], {}, "group", ["row 5"]),
        (make_rows("claim"), {"expanded": True}, "expanded", []),
        (make_rows("claim"), {"limt": 3}, None, ["limt", "'limit'"]),
        (make_rows("claim"), {"limit": 0}, "limit", ["1 or more", 0]),
        (make_rows("claim"), {"limit": 1}, "limit", ["1 trials"]),
        ("fact", {}, None, ["'fact'", "'facts'"]),
        ("facts", {"group": "x"}, "group", ["facts"]),
        ("facts", {"positive": False}, "positive", ["facts"]),
        ("facts", {"prompt": "{statement}"}, None, ["'statement'", "'candidate'"]),
    ],
)
def test_load_task_raises_when_source_or_options_are_invalid(source, options, parameter, values):
    with expect_error(*values, parameter=parameter):
        load_task(source, **options)


def test_trial_ids_are_unique():
    rows = [row | {"id": f"t{index}"} for index, row in enumerate(make_rows("claim"))]
    assert [trial.id for trial in load_task(rows).trials] == ["t0", "t1", "t2", "t3"]
    renumbered = load_task([row | {"id": "t"} for row in rows])
    assert [trial.id for trial in renumbered.trials] == ["1", "2", "3", "4"]
    assert "--group 'id'" in renumbered.notes[0]
    with expect_error(renumbered.name, " ids"):
        load_task(replace(renumbered, trials=renumbered.trials * 2))


def test_built_in_task_applies_prompt_options():
    task = load_task("maze-easy", answers="True,False", exact_answers=True, system="Be brief.")
    assert render_first_prompt(task).endswith("one word: True or False.")
    assert task.prompt.answers == Answers("True", "False", exact=True)
    assert (task.kind, task.prompt.system) == ("position", "Be brief.")
    assert load_task(task, drop=[], expanded=False, limit=None) == task
    custom = load_task(task, prompt="{candidate}?")
    assert (custom.kind, custom.prompt.cue, custom.context) == ("custom", "", None)


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("facts", {"limit": 40}),
        ("maze-hard", {"limit": 40, "answers": "NO,YES"}),
        (
            make_rows("passage", "question", "Group", "topic", "n"),
            {"group": "topic", "difficulty": "n"},
        ),
        (
            make_rows("id", "context", "b", "family"),
            {"prompt": "={id} {context} {b}", "system": "{b}"},
        ),
        ([{"claim": "=1+1"}, {"claim": "-x"}], {"labelled": False}),
    ],
)
def test_exported_task_round_trips(tmp_path, suffix, source, options):
    task = load_task(source, **options)
    exported = build_export_table(task)
    assert exported.columns[:6] == ["id", "group", "label", "context", "candidate", "family"]
    write_table(exported, tmp_path / f"a{suffix}")
    reloaded = load_task(tmp_path / f"a{suffix}", labelled=options.get("labelled"))
    assert replace(reloaded, name=task.name, notes=task.notes) == task


def test_exported_task_accepts_original_and_exported_field_names():
    exported = build_export_table(load_task(make_rows("claim")))
    for prompt in ("{claim}!", "{candidate}!"):
        assert render_first_prompt(load_task(exported, prompt=prompt)) == "claim 0!"
    assert render_first_prompt(load_task(exported.drop(TASK_COLUMN))).endswith("claim 0")
    with expect_error(repr(TASK_COLUMN), "metadata", parameter="prompt"):
        load_task([row | {TASK_COLUMN: "{}"} for row in exported.to_dicts()])


def test_literal_backslash_n_in_prompt_gets_note():
    def has_note(prompt):
        return any("--prompt-file" in note for note in load_task("facts", prompt=prompt).notes)

    assert has_note(r"True?\n{candidate}")
    assert not has_note("Is x \\neq y?\n{candidate}")
