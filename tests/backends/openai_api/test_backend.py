"""The requests sent to each kind of server, and the parsing of its responses."""

import math
import os
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
from support.errors import expect_error
from support.mock_server import (
    CONTROL_TOKEN,
    MODEL,
    MockServer,
    compute_true_margin,
    make_error_response,
)
from support.server_backend import (
    create_server_backend,
    get_margin,
    make_request,
    make_server_requests,
    run_inference,
    run_single_request,
)

from yeasayer.backends.openai_api import OpenAIBackend
from yeasayer.backends.openai_api.address import ServerAddress
from yeasayer.backends.openai_api.discovery import ServedModel
from yeasayer.backends.openai_api.server_profile import ServerProfile
from yeasayer.core.answers import Answers

SELF_HOSTED = ["vllm", "llama-server", "ollama"]
parametrize_server_kind = pytest.mark.parametrize("kind", ["compatible", *SELF_HOSTED])


def get_cache_key(server, request=None, **options):
    return (
        create_server_backend(server, **options)
        .prepare_requests([request or make_request()])[0]
        .cache_key
    )


def make_token_source(text):
    return lambda _: [(text, -0.5), ("YES", -2.0), ("NO", -3.0)]


@parametrize_server_kind
@pytest.mark.parametrize("format", ["chat", "completion"])
def test_backend_sends_one_request_per_trial(kind, format):
    with MockServer(kind) as server:
        outputs = run_inference(server, make_server_requests(12, max_new_tokens=4), format=format)
        metadata = create_server_backend(server, format=format).get_metadata(make_request())
    assert len(outputs) == len(server.generations) == 12
    for prompt, output in outputs.items():
        assert get_margin(output) == pytest.approx(compute_true_margin(prompt))
        assert output.text == ("YES" if compute_true_margin(prompt) > 0 else "NO")
    assert (metadata["server_kind"], metadata["format"]) == (kind, format)
    assert metadata["server"] == f"{server.url}/v1"


def test_backend_formats_system_text_examples_and_answer_prefix():
    request = make_request(
        "Q2", system="Be brief.", examples=(("Q1", "NO"),), answer_prefix="\nAnswer:"
    )
    with MockServer() as server:
        assert run_single_request(server, request, format="chat").text is None
        run_single_request(server, request, format="completion")
    chat, completion = (call.body for call in server.generations)
    assert [tuple(message.values()) for message in chat["messages"]] == [
        ("system", "Be brief."),
        ("user", "Q1"),
        ("assistant", "NO"),
        ("user", "Q2"),
    ]
    assert completion["prompt"] == "Be brief.\n\nQ1\nAnswer: NO\n\nQ2\nAnswer:"


@pytest.mark.parametrize("kind", ["vllm", "llama-server"])
def test_backend_uses_completions_when_model_has_no_chat_template(kind):
    with MockServer(kind, chat_template=None) as server:
        run_single_request(server)
    assert server.generations[0].path == "/v1/completions"


def test_backend_scores_at_temperature_1_and_generates_greedily():
    with MockServer(sampled_rank=1, tokens=make_token_source("Maybe")) as server:
        output = run_single_request(server, make_request(max_new_tokens=4))
    scored_body, greedy_body = (call.body for call in server.generations)
    assert (scored_body["temperature"], greedy_body["temperature"]) == (1, 0)
    assert scored_body.keys().isdisjoint({"top_p", "presence_penalty", "frequency_penalty"})
    assert (output.text, output.top_token, get_margin(output)) == ("Maybe", "Maybe", 1.0)


def test_build_body_uses_openai_parameter_names():
    profile = ServerProfile.from_model(ServedModel("gpt", "openai", {}), "auto", None)
    body = profile.build_body(
        make_request(stop=("\n",)), 8, with_logprobs=True, enable_thinking=False
    )
    assert body.keys().isdisjoint({"max_tokens", "stop", "chat_template_kwargs", "top_k"})
    assert (body["max_completion_tokens"], body["reasoning_effort"]) == (8, "none")


@parametrize_server_kind
def test_backend_truncates_text_at_first_stop_string(kind):
    request = make_request(max_new_tokens=9, stop=("\n", ";"), answers=Answers("Plan A", "Plan B"))
    with MockServer(kind, tokens=make_token_source("YES. It is; so\nmore")) as server:
        output = run_single_request(server, request)
    assert (output.text, output.log_positive) == ("YES. It is", None)
    assert len(server.generations) == 1


def test_backend_scores_answer_after_reasoning():
    def add_reasoning(reply):
        if len(server.generations) == 1:
            message = {"reasoning_content": "Hmm.", "content": "So"}
            reply["choices"][0] |= {"message": message, "finish_reason": "length"}

    with MockServer("vllm", edit_response=add_reasoning) as server:
        output = run_single_request(server, make_request(reasoning_tokens=50))
    first, second = server.generations
    assert (output.reasoning, output.reasoning_cut) == ("Hmm.\n\nSo", True)
    assert first.body["max_tokens"] == 50
    assert first.body["chat_template_kwargs"] == {"enable_thinking": True}
    assert second.body["chat_template_kwargs"] == {"enable_thinking": False}
    assert second.prompt.startswith(f"{first.prompt}\nHmm.\n\nSo\n")
    assert get_margin(output) == pytest.approx(compute_true_margin(second.prompt))


@pytest.mark.parametrize("sentinel", [-9999.0, -3.4028234663852886e38, None])
def test_backend_returns_bound_when_logprob_is_sentinel(sentinel):
    with MockServer(tokens=lambda _: [("YES", -0.1), ("w", -8.0), ("NO", sentinel)]) as server:
        output = run_single_request(server)
    assert (output.positive_is_bound, output.negative_is_bound) == (False, True)
    assert output.log_negative == pytest.approx(-8.0 + math.log(6))


def test_backend_sums_tokens_with_same_text():
    top_logprobs = [("NO", math.log(0.4)), ("YES", math.log(0.3)), ("YES", math.log(0.2))]
    with MockServer("vllm", tokens=lambda _: top_logprobs) as server:
        assert get_margin(run_single_request(server)) == pytest.approx(math.log(0.5 / 0.4))


@pytest.mark.parametrize(
    "message",
    [
        "Invalid value for 'top_logprobs': must be less than or equal to 5.",
        "Requested sample logprobs of 20, which is greater than max allowed: 5",
        "Input validation error: `top_n_tokens` must be >= 0 and <= 5. Given: 20",
    ],
)
def test_preflight_adapts_to_top_logprobs_limit(message):
    top_logprobs = [("YES", -0.1), *((f"w{rank}", -4.0 - rank) for rank in range(6)), ("NO", -11.0)]

    def enforce_limit(call):
        return make_error_response(400, message) if call.body["top_logprobs"] > 5 else None

    with MockServer(script=enforce_limit, tokens=lambda _: top_logprobs) as server:
        outputs = run_inference(server, make_server_requests(6))
    assert [call.body["top_logprobs"] for call in server.generations] == [20] + [5] * 6
    assert [
        output.negative_is_bound and output.log_negative > -11 for output in outputs.values()
    ] == [True] * 6


def test_preflight_drops_or_renames_rejected_parameters():
    def reject_parameters(call):
        if "reasoning_effort" in call.body:
            return make_error_response(
                400, "Unrecognized request argument supplied: reasoning_effort"
            )
        if "max_tokens" in call.body:
            return make_error_response(
                400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead."
            )
        return None

    with MockServer(script=reject_parameters) as server:
        assert len(run_inference(server, make_server_requests(5))) == 5
    assert len(server.generations) == 2 + 5


def test_preflight_increases_ollama_context_length():
    long_request = make_request("word " * 3000)
    with MockServer("ollama", context_length=2048) as server:
        assert len(run_inference(server, [*make_server_requests(3), long_request])) == 4
    rejected, *accepted = server.generations
    assert (rejected.body["truncate"], rejected.body["shift"]) == (False, False)
    assert [call.body["options"]["num_ctx"] for call in accepted] == [8192] * 4


def test_backend_returns_bounds_when_ollama_response_is_empty():
    def clear_completion(reply):
        reply |= {"message": {"content": ""}, "logprobs": None}

    with MockServer("ollama", edit_response=clear_completion) as server:
        output = run_single_request(server, make_request(max_new_tokens=4))
    assert (output.text, output.positive_is_bound, output.negative_is_bound) == ("", True, True)


def test_backend_retries_llama_server_when_character_spans_tokens():
    def get_tokens(_):
        return make_token_source("w" if "grammar" in server.generations[-1].body else " 日")(_)

    with MockServer("llama-server", tokens=get_tokens) as server:
        output = run_single_request(server, make_request(max_new_tokens=4))
    assert (output.text, output.top_token) == (" 日", "w")


def test_backend_sends_longest_first_then_sorts_and_deduplicates():
    texts = ["B two", "A one", "the longest of them all", "B one", "A two", "A one"]
    with MockServer() as server:
        backend = create_server_backend(server, concurrency=1)
        batches = list(
            backend.run_requests(backend.prepare_requests([make_request(text) for text in texts]))
        )
    assert sum(map(len, batches)) == 6
    assert [call.prompt for call in server.generations] == [texts[2], *sorted({*texts})[:-1]]


def test_backend_reaches_but_does_not_exceed_concurrency():
    barrier, semaphore, overflow_flags = threading.Barrier(4), threading.Semaphore(4), []

    def wait_for_barrier(call):
        if len(server.generations) > 1:
            overflow_flags.append(not semaphore.acquire(blocking=False))
            barrier.wait(20)
            semaphore.release()

    with MockServer(script=wait_for_barrier) as server:
        run_inference(server, make_server_requests(13), concurrency=4, retries=0)
    assert overflow_flags == [False] * 12


@parametrize_server_kind
def test_cache_key_depends_on_model_without_generating(kind):
    with MockServer(kind) as server, MockServer(kind) as other_server:
        first = get_cache_key(server)
        assert get_cache_key(server, replace(make_request(), name="other"), concurrency=2) == first
        other_keys = {
            get_cache_key(other_server),
            get_cache_key(server, format="completion"),
            get_cache_key(server, top_logprobs=7),
        }
        server.weights = "retrained"
        assert len({first, *other_keys, get_cache_key(server)}) == 5
    assert not server.generations


def test_cache_key_depends_on_every_request_field():
    changes = {
        "text": "Other",
        "answers": Answers(exact=True),
        "system": "S",
        "answer_prefix": ":",
        "examples": (("Q", "NO"),),
        "max_new_tokens": 1,
        "reasoning_tokens": 1,
        "stop": ("\n",),
    }
    requests = [
        make_request(),
        *(replace(make_request(), **{field: value}) for field, value in changes.items()),
    ]
    with MockServer() as server:
        prepared_requests = create_server_backend(server, format="completion").prepare_requests(
            requests
        )
    assert len({prepared.cache_key for prepared in prepared_requests}) == len(requests)


def test_cache_key_changes_when_weight_file_is_rewritten(tmp_path):
    weights = tmp_path / "model.gguf"
    weights.write_text("same size")
    with MockServer("llama-server", weights=str(weights)) as server:
        original_key = get_cache_key(server)
        os.utime(weights, (0, 0))
        assert get_cache_key(server) != original_key


def test_cache_key_depends_on_hosted_model_version(monkeypatch):
    monkeypatch.setattr(ServerAddress, "is_loopback", False)
    monkeypatch.setenv("no_proxy", "*")
    with MockServer(edit_response=lambda reply: reply.update(model=version)) as server:
        version = "judge-january"
        original_key = get_cache_key(server)
        assert get_cache_key(server) == original_key
        version = "judge-june"
        assert get_cache_key(server) != original_key


def test_metadata_uses_model_name_from_llama_server(caplog):
    with MockServer("llama-server") as server:
        assert (
            OpenAIBackend("other", server=server.url).get_metadata(make_request())["model"] == MODEL
        )
    assert repr(MODEL) in caplog.text


@pytest.mark.parametrize("kind", ["vllm", "ollama"])
def test_backend_rejects_unknown_model(kind):
    with MockServer(kind) as server, expect_error("'jduge'", "'judge"):
        OpenAIBackend("jduge", server=server.url).prepare_requests([make_request()])


@parametrize_server_kind
@pytest.mark.parametrize(
    ("invalid_request", "expected"),
    [
        (make_request(system=CONTROL_TOKEN), repr(CONTROL_TOKEN)),
        (make_request(states=True), "`states`"),
        (make_request(answers=Answers("Plan A", "Plan B")), "'Plan B'"),
    ],
)
def test_backend_rejects_invalid_request_before_generating(kind, invalid_request, expected):
    with MockServer(kind) as server, expect_error(expected):
        run_inference(server, [make_request(), invalid_request])
    assert not [call for call in server.generations if make_request().text in call.prompt]


@pytest.mark.parametrize("kind", ["vllm", "llama-server"])
def test_backend_accepts_markup_that_is_tokenized_as_text(kind):
    with MockServer(kind) as server:
        assert (
            run_single_request(server, make_request("Is <s>this</s> struck out?")).log_positive < 0
        )


def test_import_does_not_load_torch():
    code = "import sys, yeasayer.backends.openai_api; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
