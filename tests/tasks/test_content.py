"""Test which columns of a table reach the prompt and the stored task."""

import json

import polars as pl
import pytest
from support.errors import expect_error

from yeasayer import load_task
from yeasayer.commands.compare.analysis.alignment import _align_by_content
from yeasayer.tasks.exported import build_export_table


def make_rows(row_count=12, **templates):
    return [
        {"label": index % 2}
        | {name: template.format(index, half=index // 2) for name, template in templates.items()}
        for index in range(row_count)
    ]


@pytest.mark.parametrize(
    ("templates", "options", "omitted"),
    [
        ({"prompt": "Write poem {}.", "draft": "The moon rose {} times."}, {}, "draft"),
        ({"input": "Add 1 to {}.", "modelAnswer": "{}"}, {}, "modelAnswer"),
        ({"question": "What is {} squared?", "guess": "{}"}, {}, "guess"),
        ({"text": "Source {}.", "译文": "这是第{}个翻译的句子"}, {}, "译文"),
        ({"claim": "Port {half} is open.", "host": "h{}"}, {}, "host"),
        (
            {"text": "Trip {}", "plan_a": "x{}", "plan_b": "y{}"},
            {"answers": "A,B", "candidate": "plan_a"},
            "plan_b",
        ),
    ],
)
def test_default_prompt_raises_when_it_omits_judged_column(templates, options, omitted):
    rows = make_rows(**templates)
    with expect_error(repr(omitted), parameter="prompt"):
        load_task(rows, **options)
    prompt = " ".join(f"{{{name}}}" for name in templates)
    assert omitted in load_task(rows, prompt=prompt, **options).prompt.columns


def test_default_prompt_ignores_metadata():
    prose = "Some longer text {}."
    rows = make_rows(question="Is {} odd?", explanation=prose, response_time="{}", story=prose)
    assert load_task(rows, group="story").prompt.columns == ("question",)
    assert load_task(rows, candidate="question").prompt.columns == ("question",)


@pytest.mark.parametrize(
    "convert", [list, pl.DataFrame, lambda rows: pl.DataFrame(rows).to_pandas()]
)
def test_chat_messages_are_rendered_as_turns(convert):
    messages = [
        {"role": "user", "content": [{"type": "text", "text": 'Say "hi"\nnow'}], "name": None},
        {"role": "assistant", "content": [{"type": "text", "text": "hi"}], "name": "bot"},
    ]
    task = load_task(convert([{"chat": messages}]), prompt="{chat}", labelled=False)
    assert task.get_column("chat") == ['User: Say "hi"\nnow\n\nAssistant: hi\nname: bot']


def test_serialized_chat_messages_get_note():
    rows = [{"chat": json.dumps([{"role": "user", "content": "hi"}])}]
    assert "'chat'" in load_task(rows, prompt="{chat}", labelled=False).notes[0]


def test_optional_context_may_be_empty_and_forms_no_group():
    rows = make_rows(claim="Claim {}.", passage="Passage {half}.")
    rows[:4] = [row | {"passage": ""} for row in rows[:4]]
    with expect_error("'passage'", parameter="optional"):
        load_task(rows)
    task = load_task(rows, optional="Passage")
    assert (len(task.trials), task.optional) == (12, ("passage",))
    assert len({trial.group for trial in task.trials}) == 4 + 4
    reloaded = load_task(build_export_table(task))
    assert (reloaded.trials, reloaded.optional) == (task.trials, task.optional)


def test_optional_raises_when_prompt_lacks_field():
    with expect_error("'city'", parameter="optional"):
        load_task(make_rows(claim="Claim {}.", city="c{}"), optional="city")


@pytest.mark.parametrize("optional", [None, "claim"])
def test_single_empty_trial_is_excluded_with_note(optional):
    rows = [*make_rows(claim="Claim {}."), {"label": 1, "claim": " "}]
    task = load_task(rows, optional=optional)
    assert len(task.trials) == 12
    assert "1 of 13" in task.notes[-1]


def test_drop_unused_columns_keeps_used_and_requested_columns():
    rows = make_rows(claim="Claim {}.", email="u{}@example.org", city="c{}", size="{}")
    task = load_task(rows, keep="City", difficulty="size")
    assert {*task.drop_unused_columns().trials[0].fields} == {"claim", "city", "size"}
    with_new_prompt = load_task(task, prompt="{claim} {email}")
    assert "email" in with_new_prompt.drop_unused_columns().trials[0].fields
    assert "email" not in load_task(build_export_table(task)).drop_unused_columns().trials[0].fields


def test_difficulty_raises_when_numbers_have_thousands_separators():
    rows = make_rows(claim="Claim {}.", words="1{},000")
    with expect_error("'words'", "'10,000'"):
        load_task(rows, difficulty="words")


def test_stored_tasks_match_when_one_prompt_has_more_columns():
    rows = make_rows(claim="Claim {}.", source="Source {}.")
    shorter = load_task(rows, prompt="{claim}").drop_unused_columns()
    longer = load_task(rows[::-1], prompt="{source} {claim}").drop_unused_columns()
    (first_indices, second_indices), _ = _align_by_content([shorter, longer])
    assert (first_indices + second_indices).tolist() == [11] * 12
