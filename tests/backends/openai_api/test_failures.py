"""A failure is never scored, and never discards a completed output."""

import signal
import threading
from collections import Counter

import pytest
from support.errors import expect_error
from support.mock_server import MockServer, Response, compute_true_margin, make_error_response
from support.server_backend import (
    create_server_backend,
    get_margin,
    make_request,
    make_server_requests,
    record_retry_delays,
    run_inference,
    run_single_request,
)

from yeasayer.backends.openai_api import dispatch
from yeasayer.core.answers import Answers
from yeasayer.core.configs import ModelConfig
from yeasayer.core.errors import InputError, ServerError

CONCURRENT_PROMPTS = [request.text for request in make_server_requests(5)[1:]]


@pytest.fixture(autouse=True)
def retry_delays(monkeypatch):
    return record_retry_delays(monkeypatch)


def make_response_script(*responses):
    remaining = iter(responses)
    return lambda _: next(remaining, None)


def send_interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.mark.parametrize("header", [{"Retry-After": 7}, {"retry-after-ms": 7000}])
def test_client_honors_retry_after_on_429(retry_delays, header):
    with MockServer(
        script=make_response_script(make_error_response(429, "Slow down", header))
    ) as server:
        assert get_margin(run_single_request(server)) == pytest.approx(
            compute_true_margin(make_request().text)
        )
    assert retry_delays == [pytest.approx(7, rel=0.1)]


@pytest.mark.parametrize("code", [429, "502"])
def test_client_retries_error_code_in_http_200(retry_delays, code):
    with MockServer(
        script=make_response_script(make_error_response(200, "Provider is busy", code=code))
    ) as server:
        assert get_margin(run_single_request(server)) == pytest.approx(
            compute_true_margin(make_request().text)
        )
    assert len(retry_delays) == 1


def test_client_does_not_retry_when_quota_is_exhausted():
    quota_response, outputs = (
        make_error_response(429, "You exceeded your quota", code="insufficient_quota"),
        {},
    )
    with (
        MockServer(script=make_response_script(None, None, None, quota_response)) as server,
        expect_error("HTTP 429", "quota") as caught,
    ):
        run_inference(server, make_server_requests(10), outputs, concurrency=1)
    assert (len(outputs), len(server.generations)) == (3, 4)
    assert not isinstance(caught.value, ServerError)


def test_client_retries_transient_5xx():
    with MockServer(
        script=make_response_script(
            *(make_error_response(code, "Busy") for code in (500, 502, 503))
        )
    ) as server:
        assert get_margin(run_single_request(server)) == pytest.approx(
            compute_true_margin(make_request().text)
        )


def test_backend_keeps_running_requests_when_5xx_persists():
    failing_prompt, other_prompts = CONCURRENT_PROMPTS[0], CONCURRENT_PROMPTS[1:]
    barrier, attempts, outputs = threading.Barrier(4), Counter(), {}

    def handle_call(call):
        attempts[call.prompt] += 1
        if call.prompt in other_prompts or attempts[call.prompt] == 3:
            barrier.wait(20)
        return make_error_response(503, "Busy") if call.prompt == failing_prompt else None

    with (
        MockServer(script=handle_call) as server,
        expect_error("001", "HTTP 503", error_class=ServerError),
    ):
        run_inference(server, make_server_requests(500), outputs, concurrency=4, retries=2)
    assert attempts.pop(failing_prompt) == 3
    assert outputs.keys() == attempts.keys()
    assert 4 <= len(outputs) < 499


def test_client_raises_server_error_after_timeouts():
    with (
        MockServer(script=lambda _: server.stopped.wait() and None) as server,
        expect_error(" 1 s", parameter="timeout", error_class=ServerError),
    ):
        run_single_request(server, timeout=1, retries=1)
    assert len(server.generations) == 2


def test_client_raises_server_error_when_connection_fails(retry_delays):
    with MockServer() as server:
        server.kill()
        with expect_error(server.url, parameter="server", error_class=ServerError):
            run_single_request(server)
    assert len(retry_delays) == 2


def test_interrupt_keeps_running_requests_and_abandons_hung_request():
    barrier, outputs = threading.Barrier(4, action=send_interrupt), {}

    def handle_call(call):
        if call.prompt in CONCURRENT_PROMPTS:
            barrier.wait(20)
        if "004" in call.prompt:
            server.stopped.wait()

    with MockServer(script=handle_call) as server, pytest.raises(KeyboardInterrupt):
        run_inference(server, make_server_requests(500), outputs, concurrency=4, retries=0)
    assert outputs.keys() == {
        call.prompt for call in server.generations if "004" not in call.prompt
    }
    assert 4 <= len(outputs) < 499


def test_interrupt_is_deferred_while_batch_is_stored():
    outputs = []

    def store_batches(backend):
        for index, batch in enumerate(
            backend.run_requests(backend.prepare_requests(make_server_requests(500)))
        ):
            if index == 2:
                send_interrupt()
            outputs.extend(batch)

    with MockServer() as server, pytest.raises(KeyboardInterrupt):
        store_batches(create_server_backend(server))
    assert len(outputs) == len(server.generations) < 500
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_run_concurrently_cancels_jobs_when_generator_is_closed():
    release_event, started_jobs = threading.Event(), []

    def run_job(job):
        started_jobs.append((job, threading.current_thread()))
        return job == 0 or release_event.wait(20)

    batches = dispatch.run_concurrently(run_job, range(100), 1)
    next(batches)
    batches.close()
    release_event.set()
    started_jobs[0][1].join()
    assert len(started_jobs) <= 2


@pytest.mark.parametrize(
    ("change", "expected", "error_class"),
    [
        ({"logprobs": None}, "top_logprobs", InputError),
        ({"logprobs": {"content": []}}, "top_logprobs", InputError),
        ({"logprobs": {"content": [{"token": "NO", "logprob": 0}]}}, "top_logprobs", InputError),
        ({"message": {"content": "NO", "reasoning": "Hmm"}}, "reasoning tokens", InputError),
        ({"finish_reason": "abort"}, "'abort'", ServerError),
    ],
)
def test_preflight_stops_on_unusable_response(change, expected, error_class):
    with (
        MockServer(edit_response=lambda reply: reply["choices"][0].update(change)) as server,
        expect_error(expected) as caught,
    ):
        run_inference(server, make_server_requests(10))
    assert type(caught.value) is error_class
    assert sum("statement" in call.prompt for call in server.generations) == 1


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (
            make_error_response(400, "'logprobs' is not supported with this model"),
            ["HTTP 400", "log-probabilities"],
        ),
        (
            make_error_response(403, "You are not allowed to request logprobs"),
            ["HTTP 403", "not allowed", "log-probabilities"],
        ),
        (make_error_response(200, "No credit left", code=402), ["HTTP 402", "No credit left"]),
        (
            make_error_response(404, "The model `judge` does not exist"),
            ["HTTP 404", "model's name"],
        ),
        (Response(200, "<html>\x1b[2JWelcome</html>"), ["Welcome", "`server`"]),
        (Response(200, {"choices": []}), ['"choices"', "`server`"]),
    ],
)
def test_client_does_not_retry_rejected_request(response, expected):
    with MockServer(script=lambda _: response) as server:
        with expect_error(*expected) as caught:
            run_inference(server, make_server_requests(10))
        assert len(server.generations) == 1
    assert str(caught.value).isprintable()
    assert not isinstance(caught.value, ServerError)


@pytest.mark.parametrize(
    ("token", "answers", "expected"),
    [("<think>", Answers(), "reasoning tokens"), (" ", Answers("1", "0"), "' '")],
)
def test_preflight_rejects_first_token_that_cannot_be_answer(token, answers, expected):
    with (
        MockServer(tokens=lambda _: [(token, -0.01), ("w", -9.0)]) as server,
        expect_error(expected),
    ):
        run_single_request(server, make_request(answers=answers))


@pytest.mark.parametrize("context_length", [512, 1000])
def test_backend_fails_only_silently_truncated_requests(context_length):
    long_requests = [make_request("word " * 1100), make_request("a " * 1090)]
    with MockServer(context_length=context_length) as server:
        outputs = run_inference(server, [*make_server_requests(3), *long_requests])
    assert all(
        f"{context_length:,} tokens" in outputs.pop(item.text).failure for item in long_requests
    )
    assert [output.failure for output in outputs.values()] == [None] * 3


def test_backend_accepts_long_prompt_within_context_length():
    with MockServer(context_length=2048) as server:
        assert run_single_request(server, make_request("word " * 1100)).log_positive < 0


def test_backend_rejects_responses_from_second_model():
    outputs = {}
    with (
        MockServer(
            edit_response=lambda item: item.update(model=f"v{len(server.generations) // 4}")
        ) as server,
        expect_error("'v0'", "'v1'"),
    ):
        run_inference(server, make_server_requests(10), outputs, concurrency=1)
    assert len(outputs) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"concurrency": 0},
        {"concurrency": 257},
        {"format": "raw"},
        {"timeout": 0},
        {"top_logprobs": 1},
    ],
)
def test_model_config_rejects_invalid_server_option(options):
    with expect_error(parameter=next(iter(options))):
        ModelConfig(**options)
