"""Build requests and run them against a mock server."""

import time

from support.mock_server import MODEL

from yeasayer.backends.openai_api import OpenAIBackend
from yeasayer.core.answers import Answers
from yeasayer.core.request import Request


def make_request(text="Is it true?", **settings):
    return Request(text, settings.pop("answers", Answers()), name=text[:30], **settings)


def make_server_requests(count, **settings):
    return [make_request(f"Is statement {index:03} true?", **settings) for index in range(count)]


def create_server_backend(server, **options):
    return OpenAIBackend(MODEL, server=server.url, **options)


def run_inference(server, requests, partial_outputs=None, **options):
    """Return the outputs by prompt. `partial_outputs` receives those that precede a failure."""
    backend, outputs = (
        create_server_backend(server, **options),
        {} if partial_outputs is None else partial_outputs,
    )
    for batch in backend.run_requests(backend.prepare_requests(requests)):
        outputs.update((prepared.request.text, output) for prepared, output in batch)
    return outputs


def run_single_request(server, request=None, **options):
    [output] = run_inference(server, [request or make_request()], **options).values()
    return output


def get_margin(output):
    return output.log_positive - output.log_negative


def record_retry_delays(monkeypatch):
    """Record the client's retry delays instead of sleeping, and return the list."""
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    return delays
