"""Transcripts, --chat-template and --template-arg give the input that transformers gives."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.errors import expect_error
from support.guard_templates import CONVERSATION_GUARD, GUIDELINE_GUARD, RERANKER, RISK_GUARD
from support.tiny_models import (
    CHAT_TEMPLATE,
    THINKING_TEMPLATE,
    make_answering_model,
    make_tiny_tokenizer,
    save_tiny_model,
)

from yeasayer.backends.factory import create_backend
from yeasayer.backends.formats import get_prompt_key
from yeasayer.backends.huggingface.encoding import PromptEncoder
from yeasayer.backends.template_options import load_template_options
from yeasayer.core.answers import Answers
from yeasayer.core.configs import ModelConfig
from yeasayer.core.request import Request
from yeasayer.core.transcript import encode_transcript

TOKENIZER = make_tiny_tokenizer(CHAT_TEMPLATE)
END = TOKENIZER.convert_tokens_to_ids("<|end|>")
CHAT = [("user", "one"), ("assistant", "two"), ("user", "three"), ("assistant", "four")]
TOOL_TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}<|end|>{% endfor %}"
)


def make_encoder(template=None, arguments=None):
    config = ModelConfig(chat_template=template, template_arg=arguments)
    return PromptEncoder(TOKENIZER, "auto", load_template_options(config))


def make_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def make_messages(turns):
    return [{"role": role, "content": content} for role, content in turns]


def make_request(turns, text="", name="row-1"):
    return Request(text, Answers(), name, transcript=encode_transcript(make_messages(turns)))


def make_tool_request(arguments):
    call = {"function": {"name": "look_up", "arguments": arguments}}
    messages = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    return Request("Right?", Answers(), transcript=encode_transcript(messages))


def render_input(encoder, request):
    return encoder.decode(encoder.encode([request])[0])


@pytest.mark.parametrize(
    ("template", "arguments", "turns"),
    [
        (CHAT_TEMPLATE, {}, [("system", "zero"), *CHAT, ("tool", "five")]),
        (CONVERSATION_GUARD, {"categories": {"T2": "Spam"}}, CHAT),
        (GUIDELINE_GUARD, {"guideline": "No threats."}, CHAT),
        (GUIDELINE_GUARD, {"guideline": "No threats."}, CHAT[:3]),
        (RISK_GUARD, {"guardian_config": {"name": "bias"}}, [CHAT[0], ("context", "c"), CHAT[1]]),
        (RERANKER, {"instruction": "Find"}, [("query", "q"), ("document", "d")]),
        (THINKING_TEMPLATE, {"enable_thinking": True}, CHAT[:1]),
    ],
)
def test_input_matches_transformers(template, arguments, turns):
    typed_turns = [(role, make_parts(text)) for role, text in turns]
    expected = TOKENIZER.apply_chat_template(
        make_messages(typed_turns if template == CONVERSATION_GUARD else turns),
        chat_template=template,
        add_generation_prompt=True,
        **arguments,
    )["input_ids"]
    encoded = make_encoder(template, arguments).encode([*map(make_request, (turns, typed_turns))])
    assert [list(ids) for ids in encoded] == [expected, expected]


@pytest.mark.parametrize(
    ("template", "turns", "text"),
    [
        (RERANKER, [("user", "q"), ("document", "d")], ""),
        (RERANKER, [("query", "q"), ("document", "d"), ("document", "e")], ""),
        (CHAT_TEMPLATE.replace("in messages", "in messages[1:]"), CHAT, ""),
        (CHAT_TEMPLATE.replace("messages", "messages if m.role != 'a'"), [("a", "b"), *CHAT], ""),
        ("{{ messages[-1].content }}", CHAT, "Is it safe?"),
    ],
)
def test_omitted_turn_is_refused(template, turns, text):
    with expect_error("row-1", parameter="messages"):
        make_encoder(template).encode([make_request(turns, text)])


def test_guard_that_selects_turns_warns_once_and_keeps_system_check(caplog):
    encoder = make_encoder(RISK_GUARD)
    encoder.encode([make_request(CHAT), make_request(CHAT[:3])])
    assert ["2 of 4" in message for message in caplog.messages] == [True]
    with expect_error(parameter="system"):
        encoder.encode([replace(make_request(CHAT), system="Be strict.")])


def test_only_rejected_or_truncated_trials_fail():
    encoder = make_encoder(CONVERSATION_GUARD.replace("part.text", "part.text[:40]"))
    requests = [*map(make_request, (CHAT, CHAT[1:], [("user", "long " * 20)]))]
    encoder.encode(requests, failures=(failures := {}))
    assert failures.keys() == {*map(get_prompt_key, requests[1:])}


def test_tool_calls_are_rendered_or_refused():
    request = make_tool_request('{"\\u003c|end|>": "\\u003c|end|>"}')
    encoder = make_encoder(TOOL_TEMPLATE)
    assert render_input(encoder, request) == 'look_up{"<|end|>": "<|end|>"}<|end|>Right?<|end|>'
    assert encoder.encode([request])[0].count(END) == 2
    with expect_error("tool calls", parameter="chat_template"):
        make_encoder().encode([request])


@given(st.lists(st.sampled_from(["<|end|>", "<|", "end|>", "end", "|>", " ", "a"]), min_size=1))
def test_control_tokens_in_parts_stay_text(texts):
    for template in (CHAT_TEMPLATE, TOOL_TEMPLATE):
        [ids] = make_encoder(template).encode([make_request([("user", make_parts(*texts))])])
        assert ids.count(END) == 1


def test_completion_format_refuses_transcript_and_options():
    with expect_error(parameter="messages"):
        PromptEncoder(TOKENIZER, "completion").encode([make_request(CHAT)])
    with expect_error(parameter="chat_template"):
        load_template_options(ModelConfig(chat_template=RERANKER, format="completion"))


def test_missing_variable_is_named():
    with expect_error("guideline", parameter="template_arg"):
        make_encoder(GUIDELINE_GUARD).encode([make_request(CHAT)])


def test_arguments_are_json_or_text():
    items = ["a=1", 'b={"c": [true]}', 'd="No": e=f', 'g="1"', "h=NaN"]
    expected = {"a": 1, "b": {"c": [True]}, "d": '"No": e=f', "g": "1", "h": "NaN"}
    assert load_template_options(ModelConfig(template_arg=items)).arguments == expected


@pytest.mark.parametrize(
    ("template", "arguments", "value"),
    [
        (None, "guideline=a", "guideline"),
        (GUIDELINE_GUARD, "guidelines=a", "guidelines"),
        ("{% set rule = 1 %}{{ rule }}{{ messages }}", "rule=2", "rule"),
        (None, "messages=[]", "messages"),
        (None, "guideline", "KEY=VALUE"),
        (None, ["a=1", "a=2"], "twice"),
        (None, "think=False", "False"),
        (None, "config={'a': 1}", "JSON"),
    ],
)
def test_invalid_argument_is_refused(template, arguments, value):
    with expect_error(value, parameter="template_arg"):
        make_encoder(template, arguments)


@pytest.mark.parametrize(
    "content", [None, b"Is {claim} true?", b"\xff{{", b"{{" * 2**20], ids=range(4)
)
def test_invalid_template_file_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "guard.jinja").write_bytes(content)
    with expect_error("guard.jinja", parameter="chat_template"):
        make_encoder(tmp_path / "guard.jinja")


def test_options_reach_metadata_cache_key_and_ray_workers(tmp_path):
    model, path = (
        save_tiny_model(tmp_path / "model", make_answering_model()),
        tmp_path / "guard.jinja",
    )
    path.write_text(GUIDELINE_GUARD)
    request, keys = make_request(CHAT), []
    for guideline, options in [("a", {}), ("b", {}), ("b", {"ray": "local"})]:
        if options:
            assert keys[0] != keys[1]
            pytest.importorskip("ray")
        config = ModelConfig(chat_template=path, template_arg=f"guideline={guideline}", **options)
        backend = create_backend(model, config)
        metadata = backend.get_metadata(request)
        assert metadata["custom_chat_template"] == GUIDELINE_GUARD
        assert metadata["template_args"] == {"guideline": guideline}
        keys.append(backend.prepare_requests([request])[0].cache_key)
    assert keys[1] == keys[2]
    assert backend.model_spec.template == load_template_options(config)
