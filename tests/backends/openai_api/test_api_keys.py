"""An API key is sent only to its own server. Only mocks on loopback are contacted."""

import logging
import traceback

import pytest
from support.errors import expect_error
from support.mock_server import MockServer, Response, make_error_response
from support.server_backend import create_server_backend, record_retry_delays, run_single_request

from yeasayer.backends.openai_api.address import ServerAddress
from yeasayer.core.errors import InputError

KEY = "sk-made/up-4f9a1c"


@pytest.fixture(autouse=True)
def set_api_keys(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "for-openai")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Secret: for-openai")


@pytest.mark.parametrize(
    ("variable", "expected_header"), [(None, None), ("JUDGE_KEY", f"Bearer {KEY}")]
)
def test_backend_sends_only_configured_key_to_other_server(variable, expected_header):
    with MockServer() as server:
        run_single_request(server, api_key_env=variable)
    assert {call.headers.get("authorization") for call in server.calls} == {expected_header}
    assert "for-openai" not in repr(server.calls)


def test_get_api_key_returns_openai_key_only_for_openai_host():
    assert ServerAddress.from_url("https://api.openai.com").get_api_key(None) == "for-openai"
    for url in ("https://api.openai.com.example.com", "https://example.com/api.openai.com"):
        assert ServerAddress.from_url(url).get_api_key(None) is None
        with expect_error("OPENAI_API_KEY", parameter="api_key_env"):
            ServerAddress.from_url(url).get_api_key("OPENAI_API_KEY")
    with expect_error("https://api.openai.com/v1", parameter="server"):
        ServerAddress.from_url("http://api.openai.com/v1")


def test_backend_does_not_follow_redirect():
    with MockServer() as other_server:
        redirect = Response(307, "", {"Location": f"{other_server.url}/v1/chat/completions"})
        with (
            MockServer(script=lambda _: redirect) as server,
            expect_error("HTTP 307", parameter="server"),
        ):
            run_single_request(server, api_key_env="JUDGE_KEY")
    assert not other_server.calls


def test_backend_bypasses_proxy_for_loopback(monkeypatch):
    with MockServer() as proxy, MockServer() as server:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        run_single_request(server, api_key_env="JUDGE_KEY")
    assert not proxy.calls


@pytest.mark.parametrize("status", [200, 400, 401, 429, 500])
def test_backend_redacts_key_when_server_echoes_it(status, caplog, monkeypatch):
    record_retry_delays(monkeypatch)
    caplog.set_level(logging.DEBUG)
    with (
        MockServer(
            script=lambda call: make_error_response(status, call.headers["authorization"])
        ) as server,
        pytest.raises(InputError) as caught,
    ):
        run_single_request(server, api_key_env="JUDGE_KEY")
    assert "4f9a1c" not in caplog.text + "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(("variable", "expected"), [(KEY, "not set"), ("MALFORMED_KEY", "ASCII")])
def test_get_api_key_error_omits_key(variable, expected, monkeypatch):
    monkeypatch.setenv("MALFORMED_KEY", f"Bearer {KEY}")
    with MockServer() as server, expect_error(expected, parameter="api_key_env") as caught:
        create_server_backend(server, api_key_env=variable)
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        "http://me:secret@localhost/v1",
        "http://localhost/v1?key=secret",
        "localhost:8080",
        "ftp://localhost",
        "http://localhost:99999",
        "http://localhost:secret",
        "",
    ],
)
def test_from_url_rejects_invalid_url_without_echoing_it(url):
    with expect_error(parameter="server") as caught:
        ServerAddress.from_url(url)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("path", ["", "/", "/v1/", "/v1/chat/completions", "/api/chat"])
def test_from_url_normalizes_endpoint_to_base_url(path):
    assert (
        ServerAddress.from_url(f"http://localhost:8080{path}").base_url
        == "http://localhost:8080/v1"
    )
