"""`extra_body`, template options and transcripts in a server's requests and cache keys."""

import json

import pytest
from support.errors import expect_error
from support.mock_kinds import KindServer
from support.mock_server import MockServer
from support.server_backend import create_server_backend, make_request, run_single_request

from yeasayer.backends.template_options import TemplateOptions
from yeasayer.core.replies.position import VerdictPosition
from yeasayer.core.transcript import encode_transcript

SCHEMA = {"type": "object", "properties": {"password": {}, "temperature": {}}}
GRAMMAR = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def test_extra_body_is_sent_in_order_and_recorded():
    extra_body = GRAMMAR | {"provider": {"only": ["North"]}, "reasoning_effort": "low"}
    with MockServer() as server:
        backend = create_server_backend(server, extra_body=json.dumps(extra_body))
        list(backend.run_requests(backend.prepare_requests([make_request()])))
        assert backend.get_metadata(make_request())["extra_body"] == extra_body
    body = server.generations[0].body
    assert json.dumps({name: body[name] for name in extra_body}) == json.dumps(extra_body)


def test_cache_key_covers_each_new_setting_only_when_set():
    def compute_key(request=None, **options):
        backend = create_server_backend(server, **options)
        return backend.prepare_requests([request or make_request()])[0].cache_key

    with MockServer("vllm") as server:
        assert compute_key(extra_body="{}", server_kind="vllm") == compute_key()
        keys = [
            compute_key(),
            compute_key(extra_body={"json_schema": {"a": 1, "b": 1}}),
            compute_key(extra_body={"json_schema": {"b": 1, "a": 1}}),
            compute_key(template=TemplateOptions("{{ messages }}")),
            compute_key(template=TemplateOptions(None, {"guideline": "x"})),
            compute_key(server_kind="decisions"),
            compute_key(make_request(verdict_position=VerdictPosition())),
            compute_key(make_request(verdict_position=VerdictPosition("verdict"))),
            compute_key(make_request(transcript=encode_transcript(TURNS))),
        ]
    assert len({*keys}) == len(keys)


@pytest.mark.parametrize(
    ("extra_body", "expected"),
    [
        ("{", "JSON"),
        ("[]", "object"),
        ('{"seed": NaN}', "JSON"),
        ({"user": "x" * 2**20}, "1,048,576"),
        ({"temperature": 0.5}, "'temperature'"),
        ({"logit_bias": {"1": 5}}, "'logit_bias'"),
        ({"messages": []}, "'messages'"),
        ({"options": {"repeat_penalty": 2}}, "'repeat_penalty'"),
        ({"fallbacks": [{"api_key": "made-up-key"}]}, "'api_key'"),
        ({"user": "Bearer made-up-key"}, "API key"),
    ],
)
def test_invalid_extra_body_is_rejected_before_any_request(monkeypatch, extra_body, expected):
    monkeypatch.setenv("SERVER_KEY", "made-up-key")
    with MockServer() as server, expect_error(expected, parameter="extra_body") as caught:
        create_server_backend(server, extra_body=extra_body, api_key_env="SERVER_KEY")
    assert "made-up-key" not in str(caught.value)
    assert not server.calls


def test_ollama_receives_schema_as_format_and_merged_options():
    with MockServer("ollama") as server:
        run_single_request(server, extra_body=GRAMMAR | {"options": {"seed": 3}})
        with expect_error("'provider'", parameter="extra_body"):
            run_single_request(server, extra_body={"provider": {}})
    body = server.generations[0].body
    assert body["format"] == SCHEMA
    assert "response_format" not in body
    assert (body["options"]["seed"], body["options"]["temperature"]) == (3, 0)


def test_grammar_does_not_constrain_reasoning_request():
    with MockServer("vllm") as server:
        run_single_request(server, make_request(reasoning_tokens=8), extra_body=GRAMMAR)
    assert ["response_format" in call.body for call in server.generations] == [False, True]


def test_vllm_receives_template_and_arguments():
    template = TemplateOptions("{{ guideline }}", {"guideline": "x"})
    with MockServer("vllm") as server:
        run_single_request(server, template=template)
    body = server.generations[0].body
    assert body["chat_template"] == template.source
    assert body["chat_template_kwargs"] == {"enable_thinking": False, "guideline": "x"}


@pytest.mark.parametrize(
    ("kind", "template", "parameter"),
    [
        ("sglang", TemplateOptions("{{ messages }}"), "chat_template"),
        ("tgi", TemplateOptions(None, {"guideline": "x"}), "template_arg"),
        ("llama-server", TemplateOptions(None, {"unread": "x"}), "template_arg"),
        ("mistral", TemplateOptions(None, {"guideline": "x"}), "template_arg"),
    ],
)
def test_template_option_is_rejected_where_server_would_not_apply_it(kind, template, parameter):
    with KindServer(kind) as server, expect_error(parameter=parameter):
        run_single_request(server, template=template)


def test_transcript_is_sent_as_turns_before_reasoning():
    request = make_request("", transcript=encode_transcript(TURNS), reasoning_tokens=8)
    with MockServer("vllm") as server:
        assert run_single_request(server, request).failure is None
        with expect_error(parameter="messages"):
            run_single_request(server, request, format="completion")
    reasoning_turns, answer_turns = (call.body["messages"] for call in server.generations)
    assert reasoning_turns[:2] == TURNS
    assert answer_turns[:3] == reasoning_turns
    assert [turn["role"] for turn in answer_turns[3:]] == ["assistant", "user"]
