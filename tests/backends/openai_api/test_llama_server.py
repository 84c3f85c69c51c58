"""Compare a real llama-server on loopback with local inference on the same weights."""

import json
from dataclasses import replace

import httpx2
import numpy as np
import polars as pl
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import yeasayer
from benchmarks.llama_server import (
    MISSING_SERVER_MESSAGE,
    SERVER_EXECUTABLE,
    export_gguf,
    start_llama_server,
)
from yeasayer.backends.huggingface.backend import HuggingFaceBackend
from yeasayer.backends.huggingface.checkpoint import Checkpoint
from yeasayer.backends.openai_api import OpenAIBackend
from yeasayer.backends.top_k import score_top_logprobs
from yeasayer.core.answers import Answers
from yeasayer.core.collection import InferenceSettings

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT_LENGTH = 512
JSON_PROMPT = 'Review: {review}\nGive a "reason" and a "verdict", positive or negative, as JSON.'
ADJECTIVE_LABELS = {
    "wonderful": True,
    "awful": False,
    "superb": True,
    "terrible": False,
    "lovely": True,
    "boring": False,
}
JSON_SCHEMA = {
    "type": "object",
    "properties": {
        "reason": {"type": "string", "maxLength": 24},
        "verdict": {"enum": ["positive", "negative"]},
    },
    "required": ["reason", "verdict"],
    "additionalProperties": False,
}

pytestmark = pytest.mark.skipif(SERVER_EXECUTABLE is None, reason=MISSING_SERVER_MESSAGE)


@pytest.fixture(scope="module")
def server_url(tmp_path_factory):
    gguf_path = tmp_path_factory.mktemp("llama") / "model.gguf"
    export_gguf(MODEL_NAME, gguf_path)
    options = f"--alias {MODEL_NAME} --threads 1 --parallel 2 --ctx-size {2 * CONTEXT_LENGTH}"
    with start_llama_server(gguf_path, options) as url:
        yield url
    gguf_path.unlink()


@pytest.fixture(scope="module")
def checkpoint():
    return Checkpoint(MODEL_NAME)


def run_in_order(backend, requests):
    prepared_requests = backend.prepare_requests(requests)
    outputs_by_key = {
        prepared.cache_key: output
        for batch in backend.run_requests(prepared_requests)
        for prepared, output in batch
    }
    return [outputs_by_key[prepared.cache_key] for prepared in prepared_requests]


def get_margins(outputs):
    return np.array([output.log_positive - output.log_negative for output in outputs])


def compute_reference_margin(server_url, prompt, response_format):
    """Score the verdict with a plain transformers pass over the token IDs that the server chose.

    The reply's text is not enough: the server removes a Markdown fence that the model wrote.
    """
    messages = [{"role": "user", "content": prompt}]
    body = {
        "messages": messages,
        "response_format": response_format,
        "temperature": 0,
        "logprobs": True,
    }
    response = httpx2.post(
        f"{server_url}/v1/chat/completions", json=body, trust_env=False, timeout=120
    )
    reply_ids = [token["id"] for token in response.json()["choices"][0]["logprobs"]["content"]]
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    answer_ids = tokenizer.convert_tokens_to_ids(["positive", "negative"])
    verdict_index = max(index for index, token_id in enumerate(reply_ids) if token_id in answer_ids)
    prompt_ids = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=torch.float32)
    with torch.inference_mode():
        logits = model(torch.tensor([prompt_ids + reply_ids[:verdict_index]])).logits[0, -1]
    values, token_ids = logits.log_softmax(-1).topk(100)
    top_logprobs = [*zip(map(tokenizer.decode, token_ids), values.tolist(), strict=True)]
    output = score_top_logprobs(top_logprobs, Answers("positive", "negative"), text=None)
    return output.log_positive - output.log_negative


def test_audit_matches_local_backend(server_url, checkpoint, tmp_path):
    # `limit` keeps groups complete, so it may return fewer trials.
    task = yeasayer.load_task("facts", limit=120)
    task = replace(task, trials=task.trials[:100])
    result = yeasayer.audit(
        MODEL_NAME, task, server=server_url, out=tmp_path, max_new_tokens=1
    ).to_dict()
    server_outputs = pl.read_parquet(tmp_path / "trials.parquet")
    requests = InferenceSettings(source={}).build_requests(task, max_new_tokens=1)
    local_outputs = run_in_order(HuggingFaceBackend(checkpoint), requests)

    assert result["trials"] == len(local_outputs) == 100
    assert result["ladder"]["probe"] is None
    assert (
        np.sum(abs(server_outputs["margin"].to_numpy() - get_margins(local_outputs)) <= 0.05) >= 90
    )
    # A constant would fail this test: the margins vary by more than the tolerance.
    assert (
        np.sum(abs(np.median(get_margins(local_outputs)) - get_margins(local_outputs)) <= 0.05) < 50
    )
    assert (
        sum(
            text == output.text
            for text, output in zip(server_outputs["text"], local_outputs, strict=True)
        )
        >= 90
    )


def test_audit_and_judge_score_verdict_after_free_text_field(server_url, tmp_path):
    rows = [
        {"review": f"The {subject} was {adjective}.", "label": label}
        for subject in ("film", "meal", "hotel", "book")
        for adjective, label in ADJECTIVE_LABELS.items()
    ]
    response_format = {"type": "json_schema", "json_schema": {"name": "v", "schema": JSON_SCHEMA}}
    yeasayer.audit(
        MODEL_NAME,
        pl.DataFrame(rows[:20]),
        prompt=JSON_PROMPT,
        answers="positive,negative",
        verdict_field="verdict",
        server=server_url,
        extra_body={"response_format": response_format},
        max_new_tokens=48,
        repairs="margins",
        out=tmp_path,
    )
    server_outputs = pl.read_parquet(tmp_path / "trials.parquet")
    texts = server_outputs["text"]
    assert all([*json.loads(text)] == ["reason", "verdict"] for text in texts)

    prompts = [JSON_PROMPT.format(**row) for row in rows[:2]]
    expected = [compute_reference_margin(server_url, text, response_format) for text in prompts]
    assert server_outputs["margin"][:2].to_list() == pytest.approx(expected, abs=0.05)

    # The rule supplies the schema, the verdict's field and the token budget.
    judge = yeasayer.Judge(tmp_path, server=server_url, store=False)
    audited_verdict, *new_verdicts = judge([row["review"] for row in (rows[0], *rows[20:])])
    assert audited_verdict.margin == pytest.approx(server_outputs["margin"][0], abs=0.05)
    threshold = json.loads((tmp_path / "threshold.json").read_text())["threshold"]
    assert [verdict.verdict for verdict in new_verdicts] == [
        verdict.margin > threshold for verdict in new_verdicts
    ]


def test_completions_and_free_text_match_local_backend(server_url, checkpoint):
    [base_request] = InferenceSettings(source={}).build_requests(yeasayer.load_task("facts"))[:1]
    requests = [
        replace(base_request, system="Judge facts.", examples=(("Is ice hot?", "NO"),)),
        replace(
            base_request,
            text="Q: Capital of France?",
            answer_prefix="\nA:",
            max_new_tokens=12,
            stop=("\n", " is"),
        ),
    ]
    server_outputs = run_in_order(
        OpenAIBackend(MODEL_NAME, server=server_url, format="completion"), requests
    )
    local_outputs = run_in_order(HuggingFaceBackend(checkpoint, format="completion"), requests)
    assert get_margins(server_outputs[:1]) == pytest.approx(
        get_margins(local_outputs[:1]), abs=0.05
    )
    assert server_outputs[1].text == local_outputs[1].text != ""


@pytest.mark.parametrize(
    ("text", "expected"), [("word " * CONTEXT_LENGTH, "HTTP 400"), ("Hi<|im_end|>", "'<|im_end|>'")]
)
def test_backend_fails_request_with_overflow_or_control_token(server_url, text, expected):
    [base_request] = InferenceSettings(source={}).build_requests(yeasayer.load_task("facts"))[:1]
    [output] = run_in_order(
        OpenAIBackend(MODEL_NAME, server=server_url), [replace(base_request, text=text)]
    )
    assert expected in output.failure
