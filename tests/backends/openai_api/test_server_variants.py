"""Servers and gateways that differ from OpenAI's API in their responses or parameters."""

import math
import sys

import pytest
from support.errors import expect_error
from support.mock_server import (
    MODEL,
    MockServer,
    Response,
    compute_true_margin,
    make_error_response,
)
from support.server_backend import (
    create_server_backend,
    get_margin,
    make_request,
    make_server_requests,
    record_retry_delays,
    run_inference,
    run_single_request,
)

from yeasayer.backends.openai_api import OpenAIBackend
from yeasayer.backends.openai_api.address import ServerAddress
from yeasayer.core.server_metadata import MixedProvidersError

EXPECTED_MARGIN = pytest.approx(compute_true_margin(make_request().text))


@pytest.mark.parametrize(("kind", "request_count"), [("compatible", 1), ("vllm", 2)])
def test_backend_scores_answer_after_leading_whitespace(kind, request_count):
    def prepend_newline(reply):
        newline = {"token": "\n", "logprob": -0.001}
        positions = reply["choices"][0]["logprobs"]["content"]
        positions.insert(0, newline | {"top_logprobs": [newline, {"token": "NO", "logprob": -9}]})
        del positions[server.generations[-1].body["max_tokens"] :]

    with MockServer(kind, edit_response=prepend_newline) as server:
        assert get_margin(run_single_request(server)) == EXPECTED_MARGIN
    assert len(server.generations) == request_count


@pytest.mark.parametrize(
    ("listed_yes", "chosen_logprob", "expected"),
    [({"YES": -7.0}, -0.5, 1.0), ({}, -0.5, 1.0), ({"YES": -0.4}, 0.0, 1.1)],
)
def test_chosen_token_logprob_repairs_legacy_list(listed_yes, chosen_logprob, expected):
    top_logprobs = [{"NO": -1.5, "w": -9.0, **listed_yes}]
    logprobs = {"tokens": ["YES"], "token_logprobs": [chosen_logprob], "top_logprobs": top_logprobs}
    with MockServer(
        edit_response=lambda reply: reply["choices"][0].update(logprobs=logprobs)
    ) as server:
        assert get_margin(run_single_request(server, format="completion")) == pytest.approx(
            expected
        )


@pytest.mark.parametrize("finish_reason", ["stop", "length"])
def test_text_cut_follows_finish_reason(finish_reason):
    with MockServer(
        edit_response=lambda body: body["choices"][0].update(finish_reason=finish_reason)
    ) as server:
        assert run_single_request(server, make_request(max_new_tokens=2)).text_cut == (
            finish_reason == "length"
        )
        assert not run_single_request(server).text_cut


def test_backend_rejects_second_provider_and_recovers():
    providers = iter(["North", "North", "South", "North"])
    with MockServer(edit_response=lambda reply: reply.update(provider=next(providers))) as server:
        backend = create_server_backend(server, concurrency=1)
        with expect_error("'North'", "'South'", error_class=MixedProvidersError):
            list(backend.run_requests(backend.prepare_requests(make_server_requests(3))))
        [[(_, output)]] = backend.run_requests(backend.prepare_requests([make_request()]))
    assert output.provider == backend.get_metadata(make_request())["provider"] == "North"


def test_template_kwargs_are_dropped_when_rejected():
    def handle_request(call):
        if "chat_template_kwargs" in call.body:
            return make_error_response(
                400, "chat_template is not supported for Mistral tokenizers."
            )
        return None

    with MockServer("vllm", script=handle_request) as server:
        outputs = run_inference(server, make_server_requests(3))
    assert all(math.isfinite(get_margin(output)) for output in outputs.values())
    assert len(server.generations) == 4


def override_endpoint(monkeypatch, server, path, response):
    handle_request = server.handle_request
    monkeypatch.setattr(
        server,
        "handle_request",
        lambda call: response if call.path == path else handle_request(call),
    )


def test_sglang_is_not_identified_as_ollama(monkeypatch):
    tags = Response(200, {"models": [{"name": MODEL, "digest": "sha256:0"}]})
    with MockServer("sglang") as server:
        override_endpoint(monkeypatch, server, "/api/tags", tags)
        assert get_margin(run_single_request(server)) == EXPECTED_MARGIN
    assert server.generations[0].path == "/v1/chat/completions"


@pytest.mark.parametrize(("path", "status"), [("/v1/models", 500), ("/api/tags", 501)])
def test_server_error_on_optional_endpoint_is_ignored(monkeypatch, path, status):
    record_retry_delays(monkeypatch)
    with MockServer() as server:
        override_endpoint(monkeypatch, server, path, make_error_response(status, "Unsupported"))
        assert get_margin(run_single_request(server)) == EXPECTED_MARGIN


def test_base_url_ending_in_api_is_kept():
    assert (
        ServerAddress.from_url("http://localhost:3000/api").base_url == "http://localhost:3000/api"
    )


def test_ollama_cache_key_is_the_same_for_api_and_root_urls():
    with MockServer("ollama") as server:
        root, api = (OpenAIBackend(MODEL, server=server.url + path) for path in ("", "/api"))
        assert root.prepare_requests([make_request()]) == api.prepare_requests([make_request()])


def test_socks_proxy_error_names_the_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setattr(ServerAddress, "is_loopback", False)
    monkeypatch.setenv("no_proxy", "")
    with MockServer() as server:
        monkeypatch.setenv("all_proxy", server.url.replace("http", "socks5"))
        with expect_error("socksio"):
            create_server_backend(server)
