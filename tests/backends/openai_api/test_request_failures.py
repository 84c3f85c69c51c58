"""A request that fails because of its own text does not stop the others."""

import re

import pytest
from support.mock_server import (
    CONTROL_TOKEN,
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
    run_inference,
)

KINDS = ["compatible", "vllm", "llama-server", "ollama"]


def make_completion(finish_reason="stop", **message):
    return Response(200, {"choices": [{"message": message, "finish_reason": finish_reason}]})


@pytest.mark.parametrize("kind", KINDS)
def test_prepare_requests_marks_only_unsendable_requests(kind):
    requests = [
        make_request(),
        make_request(" "),
        make_request("a\ud83d"),
        make_request(f"Hi{CONTROL_TOKEN}"),
    ]
    with MockServer(kind) as server:
        backend = create_server_backend(server)
        prepared_requests = backend.prepare_requests(requests)
        server.generations.clear()
        failures = {
            prepared.cache_key: output.failure
            for batch in backend.run_requests(prepared_requests)
            for prepared, output in batch
        }
    assert failures == {prepared.cache_key: prepared.failure for prepared in prepared_requests}
    assert prepared_requests[0].failure is None
    for prepared, expected in zip(
        prepared_requests[1:], ["empty", "U+D83D", CONTROL_TOKEN], strict=True
    ):
        assert expected in prepared.failure
    assert [call.prompt for call in server.generations] == [requests[0].text]


def test_prepare_requests_detects_control_tokens_by_token_count():
    def count_tokens(reply):
        prompt = server.generations[-1].prompt.replace(CONTROL_TOKEN, "#")
        reply["usage"]["prompt_tokens"] = len(re.findall(r"\w+|\S", prompt))

    requests = [
        make_request("Now <s>20</s> 15"),
        make_request(CONTROL_TOKEN),
        make_request("<s>3</s>"),
    ]
    with MockServer(edit_response=count_tokens) as server:
        prepared_requests = create_server_backend(server).prepare_requests(requests)
    assert [prepared.failure is None for prepared in prepared_requests] == [True, False, True]
    assert len(server.generations) == 4  # The baseline, and each distinct string once.


@pytest.mark.parametrize("is_longest", [True, False])
@pytest.mark.parametrize(
    "response",
    [
        make_error_response(400, "This model's maximum context length is 8 tokens"),
        make_error_response(400, "the request exceeds the available context size"),
        make_error_response(422, "`inputs` tokens + `max_new_tokens` must be <= 8"),
        make_error_response(413, "Payload too large"),
        make_error_response(400, "The response was filtered", code="content_filter"),
        make_error_response(403, "This model requires moderation. Your input was flagged"),
        make_error_response(200, "Your input was flagged", code=403),
        make_completion("content_filter", content=None),
        make_completion(refusal="I cannot help with that."),
        make_completion(content="I cannot help with that."),
    ],
)
def test_run_requests_reports_rejected_request_and_continues(response, is_longest):
    rejected = make_request("Bad" + " text" * 20 * is_longest)
    with MockServer(script=lambda call: response if "Bad" in call.prompt else None) as server:
        outputs = run_inference(server, [*make_server_requests(3), rejected])
    assert "127.0.0.1" not in outputs.pop(rejected.text).failure
    assert {text: get_margin(output) for text, output in outputs.items()} == pytest.approx(
        {request.text: compute_true_margin(request.text) for request in make_server_requests(3)}
    )


def test_preflight_is_repeated_after_a_rejected_request():
    def handle_call(call):
        if "Bad" in call.prompt:
            return make_error_response(400, "Too long", code="context_length_exceeded")
        return (
            make_error_response(400, "logprobs must be at most 5")
            if call.body["top_logprobs"] > 5
            else None
        )

    with MockServer(script=handle_call) as server:
        outputs = run_inference(server, [make_request("Bad " * 30), *make_server_requests(4)])
    assert [output.top_logprobs_accepted for output in outputs.values()] == [None, 5, 5, 5, 5]
