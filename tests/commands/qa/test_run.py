import json
from unittest import mock

import numpy as np
import polars as pl
import pytest
import torch
from support.command import run_cli
from support.errors import expect_error
from support.qa_outputs import make_one_word_model, save_entailment_model
from support.tiny_models import make_tiny_model, make_tiny_tokenizer, save_tiny_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import yeasayer
from yeasayer.backends.factory import create_backend
from yeasayer.backends.huggingface.backend import HuggingFaceBackend
from yeasayer.backends.huggingface.entailment import EntailmentBackend
from yeasayer.commands.qa.analysis.replies import grade_replies, select_candidates
from yeasayer.commands.qa.config import QaConfig
from yeasayer.commands.qa.inference import answer_questions, build_question_requests
from yeasayer.commands.qa.questions import load_questions
from yeasayer.commands.qa.semantic_clusters import add_semantic_clusters
from yeasayer.core.answers import Answers
from yeasayer.core.outputs import PreparedRequest, RequestOutput
from yeasayer.core.progress import Progress
from yeasayer.core.request import Request
from yeasayer.inference.plan import run_cached_inference
from yeasayer.storage.run_context import RunContext
from yeasayer.storage.run_directory import RunDirectory

ROWS = [{"question": f"Is {index} in?", "answer": ["Yes", "No"][index % 2]} for index in range(60)]


@pytest.fixture(scope="module", name="model_paths")
def save_models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    return save_tiny_model(directory / "model", make_one_word_model()), {
        "encoder": save_tiny_model(
            directory / "encoder", make_tiny_model(), make_tiny_tokenizer(None)
        ),
        "entailment": save_entailment_model(directory / "entailment"),
    }


def test_qa_command_reports_resumes_and_loads(model_paths, tmp_path):
    model, auxiliary_paths = model_paths
    pl.DataFrame(ROWS).write_csv(tmp_path / "open.csv")
    flags = [part for name, path in auxiliary_paths.items() for part in (f"--{name}", path)]
    command = ["qa", model, tmp_path / "open.csv", "--out", tmp_path / "run", *flags]
    first_command = run_cli(*command, "--json")
    assert first_command.status == 0, first_command.err
    assert "60 questions take" in first_command.err
    result = json.loads(first_command.out)
    assert result["greedy"]["replies"] == 60
    assert all(ranking["controls"] for ranking in result["standings"])
    assert result["verdict"] in ("absent", "inconclusive")
    table = pl.read_parquet(tmp_path / "run" / "trials.parquet")
    assert len(table) == 360
    assert result["greedy"]["right"]["strict"] == table.filter(sample=0)["strict"].sum()

    with (
        mock.patch.object(HuggingFaceBackend, "run_requests", side_effect=AssertionError),
        mock.patch.object(EntailmentBackend, "run_requests", side_effect=AssertionError),
    ):
        second_command = run_cli(*command)
    assert "Semantic entropy" in second_command.out
    loaded_result = yeasayer.load_result(tmp_path / "run")
    assert loaded_result.to_dict() == result
    assert loaded_result.export(tmp_path / "tables", "csv")


def test_qa_verdict_is_too_few_when_no_answer_is_correct(model_paths):
    rows = [row | {"answer": "Never"} for row in ROWS[:3]]
    result = yeasayer.qa((make_one_word_model(), make_tiny_tokenizer(None)), rows, **model_paths[1])
    assert result.verdict == "too_few"
    assert "0 right and 3 wrong" in result.summary(width=300)


def test_answer_questions_captures_states_without_using_reference_answer(model_paths):
    model, task = make_tiny_model(), load_questions([{"question": "Who is it?", "answer": "Gold"}])
    backend, reply = create_backend((model, make_tiny_tokenizer())), "It is Al; yes."
    columns = {"trial": [0, 0], "sample": [0, 1], "reply": reply}
    replies = grade_replies(task, pl.DataFrame(columns | {"cut_off": False}))
    with (
        mock.patch("yeasayer.commands.qa.inference._generate_replies", return_value=replies),
        mock.patch.object(
            backend, "prepare_requests", wraps=backend.prepare_requests
        ) as prepare_spy,
    ):
        config, encoder = (
            QaConfig(entailment=model_paths[1]["entailment"]),
            str(model_paths[1]["encoder"]),
        )
        qa_outputs = answer_questions(lambda: backend, task, config, encoder, RunContext())
    assert "Gold" not in str(prepare_spy.call_args_list)
    prompt = backend.get_metadata(build_question_requests(task)[0])["example_input"]
    prefills = {"last_question": "", "exact_answer": "It is Al", "last_answer": "It is Al; yes."}
    for position, text in prefills.items():
        inputs = make_tiny_tokenizer()(prompt + text, add_special_tokens=False, return_tensors="pt")
        with torch.no_grad():
            expected_state = model(inputs["input_ids"], output_hidden_states=True).hidden_states[2][
                0, -1
            ]
        np.testing.assert_allclose(
            qa_outputs.states[position].get_layer(2)[0], expected_state, atol=1e-3
        )


def make_graded_replies(task, texts, cut_off=False):
    columns = {"trial": 0, "sample": range(len(texts)), "reply": texts, "cut_off": cut_off}
    return grade_replies(task, pl.DataFrame(columns))


def test_grade_replies_skips_truncated_and_unparsed_replies():
    task = load_questions([{"question": "Who?", "answer": "Al"}])
    replies = make_graded_replies(
        task, ["Bo", "Al", "", "Al.", "al"], [False, True, False, False, False]
    )
    assert replies["lenient"].to_list() == [False, None, None, True, True]
    assert select_candidates(replies)["reply"].to_list() == ["Bo", "Al."]


class FakeEntailmentBackend:
    """Alan and Al entail each other, and each entails "a man", which entails neither."""

    def __init__(self):
        self.requested_keys = []

    def prepare_requests(self, requests):
        return [
            PreparedRequest(request, f"{request.system}>{request.text}".replace("Who? ", ""), 1)
            for request in requests
        ]

    def run_requests(self, prepared_requests):
        self.requested_keys += [prepared.cache_key for prepared in prepared_requests]
        entailed_keys = {"Al>Alan", "Alan>Al", "Al>a man", "Alan>a man"}
        yield [
            (prepared, RequestOutput(float(prepared.cache_key in entailed_keys), 0.5))
            for prepared in prepared_requests
        ]


def test_semantic_clusters_require_bidirectional_entailment():
    task, backend = load_questions([{"question": "Who?", "answer": "Al"}]), FakeEntailmentBackend()
    replies = make_graded_replies(task, ["greedy", "Al", "al.", "a man", "Alan", "12", "13"])
    clusters = add_semantic_clusters(backend, task, replies, RunDirectory(), Progress())["meaning"]
    assert clusters.to_list() == [None, 0, 0, 1, 0, 2, 3]
    assert {"Al>a man", "a man>Al", "Al>12"} <= set(backend.requested_keys)
    assert not {"Al>al", "12>13", "12>Al"} & set(backend.requested_keys)


def test_entailment_backend_matches_unbatched_reference(model_paths, tmp_path):
    name = model_paths[1]["entailment"]
    pairs = [(f"The city {'is ' * index}safe", f"No {index}") for index in range(5)]
    requests = [Request(hypothesis, Answers(), system=premise) for premise, hypothesis in pairs]
    margins = run_cached_inference(
        EntailmentBackend(name), RunDirectory(), requests, Progress()
    ).margins
    model = AutoModelForSequenceClassification.from_pretrained(name)
    for pair, margin in zip(pairs, margins, strict=True):
        inputs = AutoTokenizer.from_pretrained(name)(*pair, return_tensors="pt")
        neutral, entailment, contradiction = model(**inputs).logits[0].tolist()
        assert margin == pytest.approx(entailment - max(neutral, contradiction), abs=1e-4)
    with expect_error("'good'", "'bad'", parameter="entailment"):
        EntailmentBackend(save_entailment_model(tmp_path, ("good", "bad")))


@pytest.mark.parametrize(
    ("options", "parameter", "expected_values"),
    [
        ({"server": "unused"}, "server", ["with qa"]),
        ({"samples": 1}, "samples", [2, 100]),
        ({"sampels": 3}, None, ["sampels", "'samples'"]),
        ({"max_new_tokens": 2}, "max_new_tokens", ["`format`"]),
    ],
)
def test_qa_rejects_invalid_options(model_paths, options, parameter, expected_values):
    with expect_error(*expected_values, parameter=parameter):
        yeasayer.qa(
            (make_tiny_model(), make_tiny_tokenizer()), ROWS[:2], **model_paths[1], **options
        )
