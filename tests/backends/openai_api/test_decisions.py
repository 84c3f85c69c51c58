"""Margins from the decisions API, in OpenAI's and vLLM's format and in SGLang's."""

import math

import polars as pl
import pytest
from support.errors import expect_error
from support.mock_kinds import KindServer
from support.mock_server import MODEL, compute_true_margin
from support.server_backend import get_margin, make_request, run_single_request

import yeasayer
from yeasayer.core.answers import Answers
from yeasayer.core.replies.position import VerdictPosition

MARGIN = compute_true_margin(make_request().text)


@pytest.mark.parametrize("kind", ["compatible", "vllm", "sglang"])
@pytest.mark.parametrize(
    ("system", "answers", "is_predicate"),
    [
        ("The claim is true.", Answers(), True),
        ("Pick one.", Answers("Option A", "Option B"), False),
        ("The claim is true.", Answers("no", "yes"), False),
        (None, Answers(), False),
    ],
)
def test_decision_gives_log_odds_of_positive_answer(kind, system, answers, is_predicate):
    request = make_request(system=system, answers=answers, max_new_tokens=4)
    with KindServer(kind) as server:
        output = run_single_request(server, request, server_kind="decisions")
    body = server.calls[-1].body
    assert body["input"] == request.text
    assert (body["questions"][0]["type"] != "choice") == is_predicate
    assert system is None or system in body["questions"][0].values()
    assert get_margin(output) == pytest.approx(MARGIN)
    assert output.text == (answers.positive if MARGIN > 0 else answers.negative)


def test_probability_of_one_gives_finite_bound():
    with KindServer(margin_scale=100 / MARGIN) as server:
        output = run_single_request(server, server_kind="decisions")
    assert output.negative_is_bound
    assert not output.positive_is_bound
    assert get_margin(output) == pytest.approx(53 * math.log(2))


def test_refusal_fails_only_its_request():
    with KindServer() as server:
        output = run_single_request(server, make_request("Refuse this."), server_kind="decisions")
    assert "refused" in output.failure


@pytest.mark.parametrize(
    ("settings", "options", "parameter"),
    [
        ({"reasoning_tokens": 8}, {}, "reason"),
        ({"verdict_position": VerdictPosition("verdict")}, {}, "verdict_field"),
        ({"examples": (("Is ice hot?", "NO"),)}, {}, "messages"),
        ({}, {"top_logprobs": 5}, "top_logprobs"),
    ],
)
def test_decisions_reject_options_that_need_generation(settings, options, parameter):
    with KindServer("vllm") as server, expect_error(parameter=parameter):
        run_single_request(server, make_request(**settings), server_kind="decisions", **options)


def test_audit_and_judge_use_decisions_endpoint(tmp_path):
    prompts = [f"Is statement {index} true?" for index in range(48)]
    margins = [*map(compute_true_margin, prompts)]
    rows = pl.DataFrame({"question": prompts, "label": [margin > 1 for margin in margins]})
    with KindServer("sglang") as server:
        url = f"{server.url}/v1/decisions"
        yeasayer.audit(MODEL, rows, prompt="{question}", server=url, out=tmp_path, progress=False)
        verdict = yeasayer.Judge(tmp_path, server=server.url, store=False)("Ice is cold.")
    assert pl.read_parquet(tmp_path / "trials.parquet")["margin"].to_list() == pytest.approx(
        margins
    )
    assert verdict.margin == pytest.approx(compute_true_margin("Ice is cold."))
    assert not server.generations
