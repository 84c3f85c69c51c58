"""--messages reads a column of chat messages from any source, and sends it as turns."""

import json

import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.errors import expect_error

from yeasayer.backends.formats import build_chat_messages
from yeasayer.core.collection import InferenceSettings
from yeasayer.core.configs import DataConfig
from yeasayer.core.prompt import Prompt
from yeasayer.core.replies.position import VerdictPosition
from yeasayer.tasks.exported import build_export_table
from yeasayer.tasks.load import load_task
from yeasayer.tasks.variants import select_few_shot_examples

CALL = {"id": "1", "type": "function", "function": {"name": "look_up", "arguments": '{"a": 1}'}}
CHATS = [
    [{"role": "user", "content": 'Say "é"\n{x}'}, {"role": "assistant", "content": "No."}],
    [
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "7", "tool_call_id": "1"},
    ],
]


def make_rows(chats=CHATS):
    return [
        {"chat": chat, "topic": f"t{index}", "label": index % 2 == 0}
        for index, chat in enumerate(chats)
    ]


def load_chats(source, **options):
    return load_task(source, DataConfig(messages="chat", **options))


def list_sent_messages(task):
    return [*map(build_chat_messages, InferenceSettings(source={}).build_requests(task))]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv", "repr.csv", "pandas", "polars"])
def test_every_source_gives_same_turns(tmp_path, suffix):
    rows, source = make_rows(), tmp_path / f"chats.{suffix}"
    if suffix == "jsonl":
        source.write_text("\n".join(map(json.dumps, rows)))
    elif suffix == "csv":
        pl.DataFrame([row | {"chat": json.dumps(row["chat"])} for row in rows]).write_csv(source)
    elif suffix == "repr.csv":
        pd.DataFrame(rows).to_csv(source, index=False)
    else:
        pd.DataFrame(rows).to_parquet(source)
        source = {"pandas": pd.read_parquet, "polars": pl.read_parquet}.get(suffix, str)(source)
    assert list_sent_messages(load_chats(source)) == CHATS


@given(st.lists(st.tuples(st.sampled_from(["user", "query"]), st.text()), min_size=1, max_size=4))
def test_any_text_is_sent_unchanged(turns):
    chat = [{"role": role, "content": text} for role, text in turns]
    assert list_sent_messages(load_chats(make_rows([chat, CHATS[0]])))[0] == chat


def test_sharegpt_and_typed_parts_are_converted():
    sharegpt = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    parts = [{"role": "user", "content": [{"type": "input_text", "text": "c"}]}]
    assert list_sent_messages(load_chats(make_rows([sharegpt, parts]))) == [
        [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}],
        [{"role": "user", "content": [{"type": "text", "text": "c"}]}],
    ]


def test_prompt_is_further_user_turn():
    task = load_chats(make_rows(), prompt="About {topic}?", system="Be strict.")
    assert list_sent_messages(task)[0] == [
        {"role": "system", "content": "Be strict."},
        *CHATS[0],
        {"role": "user", "content": "About t0?"},
    ]
    assert task.prompt.format_input(task.trials[0].fields) == (
        'User: Say "é"\n{x}\n\nAssistant: No.\n\nUser: About t0?'
    )


@pytest.mark.parametrize(
    ("chat", "value"),
    [
        ("Hello", "Hello"),
        ([{"content": "a"}], "role"),
        ([{"role": "user"}], "content"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "image_url"),
        ([{"role": "user", "content": "a", "images": ["x"]}], "images"),
        ([{"role": "assistant", "tool_calls": ["f"]}], "tool_calls"),
        ('[{"role": "user", "content": "\\ud800"}]', "surrogate"),
        ("[" * 30 + "]" * 30, "nested"),
    ],
)
def test_invalid_transcript_is_refused(chat, value):
    with expect_error(value, "row 2", parameter="messages"):
        load_chats(make_rows([CHATS[0], chat]))


@pytest.mark.parametrize(
    "option", [{"prompt": "{chat}"}, {"context": "chat"}, {"optional": "chat"}]
)
def test_transcript_column_has_no_other_role(option):
    with expect_error("chat", parameter="messages"):
        load_chats(make_rows(), **option)


def test_built_in_task_and_shots_refuse_messages():
    with expect_error(parameter="messages"):
        load_chats("facts")
    with expect_error(parameter="shots"):
        select_few_shot_examples(load_chats(make_rows()), 2, 0)


def test_duplicates_share_group_whatever_their_key_order():
    reordered = [dict(reversed(message.items())) for message in CHATS[0]]
    groups = [trial.group for trial in load_chats(make_rows([*CHATS, reordered])).trials]
    assert groups[0] == groups[2] != groups[1]


@pytest.mark.parametrize("options", [{}, {"prompt": "About {topic}?", "verdict_field": "ok"}])
def test_exported_task_loads_without_options(options):
    task = load_chats(make_rows(), **options)
    imported = load_task(build_export_table(task))
    assert imported.prompt == task.prompt
    assert list_sent_messages(imported) == list_sent_messages(task)


def test_verdict_position_is_set_and_survives_rewording():
    task = load_task("facts", DataConfig(verdict_after="So:", limit=20))
    reworded = load_task(task, DataConfig(answers="true,false"))
    assert reworded.prompt.verdict_position == VerdictPosition(marker="So:")


def test_prompt_repr_omits_unset_fields():
    assert repr(Prompt("{a}")).endswith("cue='')")
    assert repr(Prompt("", messages="chat")).endswith("cue='', messages='chat')")
