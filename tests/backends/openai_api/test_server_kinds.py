"""Each kind of server: its detection, the verdict in its reply, and exact log-probabilities."""

import json
from dataclasses import replace

import pytest
from support.errors import expect_error
from support.mock_kinds import AZURE_KEY, AZURE_PATH, JSON_REPLY, VERDICT, KindServer
from support.mock_server import MODEL, compute_true_margin, make_error_response
from support.server_backend import (
    create_server_backend,
    get_margin,
    make_request,
    run_single_request,
)

from yeasayer.backends.openai_api import OpenAIBackend
from yeasayer.backends.openai_api.address import ServerAddress
from yeasayer.backends.verdict_token import MissingTopLogprobsError
from yeasayer.core.redaction import Redactor
from yeasayer.core.replies.position import VerdictPosition

REQUEST = make_request(
    "Is it true?  Reply in JSON.\n", max_new_tokens=32, verdict_position=VerdictPosition("verdict")
)
MARGIN = compute_true_margin(REQUEST.text)
VERDICT_INDEX = JSON_REPLY.index(VERDICT)
THINKING = ("<think>", '{"verdict": "', "NO", '"}', "</think>")


def run_backend(backend, request=REQUEST):
    [[(_, output)]] = backend.run_requests(backend.prepare_requests([request]))
    return output


@pytest.mark.parametrize(
    ("mock_kind", "option", "expected_kind"),
    [
        *((kind, None, kind) for kind in ("vllm", "sglang", "tgi", "llama-server", "ollama")),
        ("compatible", None, "compatible"),
        ("mistral", None, "vllm"),
        ("gemini", "gemini", "gemini"),
        ("compatible", "openai", "openai"),
        ("compatible", "vllm", "vllm"),
    ],
)
def test_backend_sends_prompt_unchanged_and_scores_verdict(mock_kind, option, expected_kind):
    with KindServer(mock_kind) as server:
        backend = create_server_backend(server, server_kind=option)
        output = run_backend(backend)
        assert backend.get_metadata(REQUEST)["server_kind"] == expected_kind
    [body] = [call.body for call in server.generations if call.prompt == REQUEST.text]
    assert body["messages"] == [{"role": "user", "content": REQUEST.text}]
    assert body.get("options", body)["temperature"] == 0
    assert mock_kind != "tgi" or "presence_penalty" not in body
    assert get_margin(output) == pytest.approx(MARGIN)
    assert output.verdict_tokens == VERDICT_INDEX
    assert json.loads(output.text)["verdict"] == output.top_token == ("YES" if MARGIN > 0 else "NO")


@pytest.mark.parametrize("path", [AZURE_PATH, "?api-version=2024-10-21"])
def test_azure_receives_api_version_and_key_header(monkeypatch, path):
    monkeypatch.setenv("AZURE_KEY", AZURE_KEY)
    with KindServer("azure") as server:
        backend = OpenAIBackend(MODEL, server=server.url + path, api_key_env="AZURE_KEY")
        assert get_margin(run_backend(backend)) == pytest.approx(MARGIN)
    assert all("authorization" not in call.headers for call in server.calls)


@pytest.mark.parametrize(
    ("url", "base_path", "kind"),
    [
        ("https://x.openai.azure.com", "/openai/v1", "azure"),
        ("https://x.openai.azure.com/openai/v1/?api-version=preview", "/openai/v1", "azure"),
        ("https://generativelanguage.googleapis.com", "/v1beta/openai", "gemini"),
    ],
)
def test_address_shows_kind_of_hosted_server(url, base_path, kind):
    address = ServerAddress.from_url(url)
    assert (address.base_url, address.kind) == (f"https://{address.host}{base_path}", kind)


@pytest.mark.parametrize("query", ["api-version=2024-10-21&key=secret", "k=secret&api-version=v1"])
def test_address_rejects_query_beside_api_version(query):
    with expect_error(parameter="server") as caught:
        ServerAddress.from_url(f"http://localhost/openai?{query}")
    assert "secret" not in str(caught.value)


def test_unknown_server_kind_is_rejected():
    with KindServer() as server, expect_error("sglang", parameter="server_kind"):
        create_server_backend(server, server_kind="sg-lang")


def test_redactor_hides_private_address_of_openai_kind():
    source = {"server": "http://proxy.internal/v1", "server_kind": "openai"}
    assert Redactor(source).redact(source)["server"] == "URL"


@pytest.mark.parametrize("kind", ["sglang", "tgi"])
def test_detected_kind_keeps_cache_key_of_compatible_server(kind):
    with KindServer(kind) as server:
        detected, compatible = (
            create_server_backend(server, server_kind=option).prepare_requests([make_request()])
            for option in (None, "compatible")
        )
    assert detected == compatible


@pytest.mark.parametrize("kind", ["vllm", "sglang", "llama-server", "ollama"])
def test_verdict_follows_reasoning_in_separate_field(kind):
    with KindServer(kind, reasoning=THINKING) as server:
        output = run_single_request(server, REQUEST)
        first_token_output = run_single_request(server, replace(REQUEST, verdict_position=None))
    assert get_margin(output) == pytest.approx(MARGIN)
    assert output.verdict_tokens == len(THINKING) + VERDICT_INDEX
    assert output.reasoning == first_token_output.reasoning == '{"verdict": "NO"}'
    assert first_token_output.positive_is_bound
    assert first_token_output.negative_is_bound


def test_reply_that_is_cut_before_verdict_has_no_margin():
    with KindServer("vllm") as server:
        output = run_single_request(server, replace(REQUEST, max_new_tokens=VERDICT_INDEX))
    assert output.verdict_missing
    assert output.text_cut
    assert output.log_positive is None


def test_verdict_is_sampled_when_server_applies_temperature():
    with KindServer(applies_temperature=True) as server:
        assert get_margin(run_single_request(server, REQUEST)) == pytest.approx(MARGIN)
    assert server.generations[-1].body["temperature"] == 1


def test_speculative_decoding_without_logprobs_stops_run():
    def accept_drafts(response):
        for position in response["choices"][0]["logprobs"]["content"][1:]:
            position.update(logprob=0.0, top_logprobs=[])

    with (
        KindServer("llama-server", edit_response=accept_drafts) as server,
        expect_error("Speculative", error_class=MissingTopLogprobsError),
    ):
        run_single_request(server, REQUEST)


def test_reasoning_effort_is_dropped_for_model_that_always_thinks():
    def reject_effort(call):
        if "reasoning_effort" in call.body:
            return make_error_response(400, "This model only works in thinking mode.")
        return None

    with KindServer("gemini", script=reject_effort) as server:
        output = run_single_request(server, REQUEST, server_kind="gemini")
    assert get_margin(output) == pytest.approx(MARGIN)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("reply", [JSON_REPLY, (VERDICT,), ("\n", VERDICT)])
def test_exact_logprobs_replace_bound(kind, reply):
    scale = 30 / abs(MARGIN)
    request = REQUEST if reply == JSON_REPLY else replace(REQUEST, verdict_position=None)
    with KindServer(kind, reply=reply, margin_scale=scale) as server:
        output = run_single_request(server, request)
    assert not (output.positive_is_bound)
    assert not (output.negative_is_bound)
    assert get_margin(output) == pytest.approx(scale * MARGIN)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("settings", [{"has_exact_scores": False}, {"score_shift": -2}])
def test_bound_is_kept_when_exact_logprobs_are_missing_or_inconsistent(kind, settings):
    with KindServer(kind, margin_scale=30 / abs(MARGIN), **settings) as server:
        output = run_single_request(server, REQUEST)
    assert output.positive_is_bound != output.negative_is_bound
    assert 0 < get_margin(output) / MARGIN < 30 / abs(MARGIN)


def test_listed_answers_need_no_second_request():
    with KindServer("sglang") as server:
        run_single_request(server, REQUEST)
    assert [call.path for call in server.calls if call.body] == ["/v1/chat/completions"]
