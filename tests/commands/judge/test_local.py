"""Judge with local weights, and apply the exported logit bias in plain transformers."""

import copy
import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.errors import expect_error
from support.tiny_models import make_answering_model, make_tiny_tokenizer, save_tiny_model

import yeasayer
from yeasayer import Judge
from yeasayer.core.collection import Collection, InferenceSettings
from yeasayer.core.prompt import Prompt
from yeasayer.core.task import Task
from yeasayer.repairs.logit_bias import compute_logit_bias
from yeasayer.repairs.rule_file import Answer, PromptSpec, Tokens

WORDS = ["capital", "city", "true", "word", "safe", "one", "the", "of"]


def make_sentences(max_count, seed):
    rng = random.Random(seed)
    return [*dict.fromkeys(" ".join(rng.choices(WORDS, k=5)) for _ in range(max_count))]


def run_audit(model, out, **options):
    """Audit with labels that split the model's margins at their median, which is far from zero."""
    options = {"answers": "Yes,No", "max_new_tokens": 1, "progress": False, "out": out} | options
    rows = [{"statement": text} for text in make_sentences(60, 0)]
    margins = yeasayer.collect(
        model, rows, labelled=False, controls=False, **options
    ).outputs.margins
    rows = [
        row | {"label": margin > np.median(margins)}
        for row, margin in zip(rows, margins, strict=True)
    ]
    return yeasayer.audit(model, rows, controls=False, **options)


@pytest.fixture(name="model", scope="module")
def make_biased_model():
    biased_model = make_answering_model(words=("Yes", "yes", "No", "no"))
    with torch.no_grad():
        biased_model.lm_head.bias[make_tiny_tokenizer().convert_tokens_to_ids(["Yes", "yes"])] += 3
        # The positive answer then has two likely surface forms, and the negative has one.
        biased_model.lm_head.bias[make_tiny_tokenizer().convert_tokens_to_ids("no")] -= 4
    return biased_model


@pytest.fixture(name="model_directory", scope="module")
def save_biased_model(model, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), model)


@pytest.fixture(name="audit", scope="module")
def audit_biased_model(model_directory, tmp_path_factory):
    return run_audit(model_directory, tmp_path_factory.mktemp("run"))


def test_judge_matches_sequential_margins_when_called_from_threads(audit):
    judge, texts = Judge(audit.folder, store=False), make_sentences(40, 5)
    sequential_margins = [verdict.margin for verdict in judge(texts)]
    with ThreadPoolExecutor(8) as executor:
        concurrent_margins = [verdict.margin for verdict in executor.map(judge, texts)]
    assert concurrent_margins == pytest.approx(sequential_margins, abs=1e-3)
    assert judge.report().rows == 2 * len(texts)


@pytest.mark.parametrize("is_tokenizer_shared", [True, False])
def test_judges_match_sequential_margins_when_sharing_model(model, audit, is_tokenizer_shared):
    tokenizer = make_tiny_tokenizer()
    tokenizers = tokenizer, tokenizer if is_tokenizer_shared else copy.deepcopy(tokenizer)
    judges = [
        Judge(audit.folder, model=(model, judge_tokenizer), store=False)
        for judge_tokenizer in tokenizers
    ]
    texts = [f"{text} {tokenizer.eos_token}" for text in make_sentences(24, 6)]
    expected = [verdict.margin for verdict in judges[0](texts)]
    with ThreadPoolExecutor(4) as executor:
        margins = executor.map(
            lambda index: judges[index % 2](texts[index]).margin, range(len(texts))
        )
        assert list(margins) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("repair", [None, "probe"])
def test_judge_returns_null_verdict_when_row_exceeds_context(audit, repair):
    judge = Judge(audit.folder, repair=repair, store=False)
    long_verdict, short_verdict = judge(["city " * 20_000, "the city"])
    assert (long_verdict.verdict, long_verdict.doubt) == (None, "invalid")
    assert short_verdict.probability == pytest.approx(judge("the city").probability, abs=1e-4)


def test_collect_excludes_overlong_trial_from_all_controls(model_directory):
    texts = make_sentences(12, 2)
    rows = [
        {"claim": text, "context": text[::-1], "label": index % 2}
        for index, text in enumerate(texts)
    ]
    rows[4]["context"] = "city " * 20_000
    collection = yeasayer.collect(
        model_directory, rows, answers="Yes,No", max_new_tokens=0, progress=False
    )
    assert "5" not in {trial.id for trial in collection.task.trials}
    for outputs in (collection.outputs, collection.variants["candidate_only"]):
        assert len(outputs.margins) == len(collection.task.trials) == len(rows) - 1


def decode_with_logit_bias(model, rule_file, text):
    """Decode one token using only threshold.json and transformers.

    Returns whether the token is positive, and the logits of the positive and the negative tokens.
    """
    tokenizer = make_tiny_tokenizer()
    input_text = rule_file["prompt"]["input_template"].replace("{statement}", text)
    inputs = tokenizer(input_text, add_special_tokens=False, return_tensors="pt")
    bias = [[[int(token)], value] for token, value in rule_file["logit_bias"].items()]
    generation = model.generate(
        **inputs,
        max_new_tokens=1,
        do_sample=False,
        sequence_bias=bias,
        output_scores=True,
        return_dict_in_generate=True,
    )
    positive_ids, negative_ids = (
        [tokens["ids"][0] for tokens in rule_file[polarity]["tokens"] if len(tokens["ids"]) == 1]
        for polarity in ("positive", "negative")
    )
    token, [[scores]] = generation.sequences[0, -1].item(), generation.scores
    assert token in positive_ids + negative_ids
    return token in positive_ids, scores[positive_ids], scores[negative_ids]


def test_logit_bias_reproduces_verdicts_when_answers_are_exact(model, model_directory, tmp_path):
    result = run_audit(model_directory, tmp_path, exact_answers=True, states=False)
    assert result.ladder.forced.balanced_accuracy.value == 0.5
    rule_file, texts = json.loads((tmp_path / "threshold.json").read_text()), make_sentences(30, 1)
    verdicts = [verdict.verdict for verdict in Judge(tmp_path)(texts)]
    assert 5 < sum(verdicts) < 25
    assert [decode_with_logit_bias(model, rule_file, text)[0] for text in texts] == verdicts
    assert "verdicts are the same" in rule_file["logit_bias_notes"][-1]


def test_logit_bias_differs_only_within_reported_gap_when_forms_are_pooled(model, audit):
    rule_file, texts = (
        json.loads((audit.folder / "threshold.json").read_text()),
        make_sentences(40, 1),
    )
    threshold, bias = rule_file["threshold"], [*rule_file["logit_bias"].values()]
    bias_difference, gaps, mismatch_count = bias[-1] - bias[0], [], 0
    for text, verdict in zip(texts, Judge(audit.folder)(texts), strict=True):
        greedy_verdict, positive_logits, negative_logits = decode_with_logit_bias(
            model, rule_file, text
        )
        pooled_margin = (positive_logits.logsumexp(0) - negative_logits.logsumexp(0)).item()
        assert pooled_margin + bias_difference == pytest.approx(verdict.margin, abs=1e-3)
        gaps.append((positive_logits.max() - negative_logits.max()).item() - pooled_margin)
        interval = sorted(
            [verdict.margin, verdict.margin + gaps[-1] - (bias_difference - threshold)]
        )
        assert (greedy_verdict != verdict.verdict) == (interval[0] <= threshold < interval[1])
        mismatch_count += greedy_verdict != verdict.verdict
    assert 0 < mismatch_count < 8
    assert np.quantile(gaps, 0.25) < bias_difference - threshold < np.quantile(gaps, 0.75) < -0.1
    assert f"a gap of {bias_difference - threshold:.4f}" in rule_file["logit_bias_notes"][-1]


def test_logit_bias_is_none_when_answers_share_first_token():
    positive, negative = (
        Answer(
            word=word, spellings=[word], tokens=[Tokens(ids=[7, last_token_id], text=f" {word}")]
        )
        for word, last_token_id in (("1", 8), ("0", 9))
    )
    collection = Collection(Task("", (), Prompt("")), None, InferenceSettings(source={}))
    bias, [note] = compute_logit_bias(
        collection, 2.0, positive, negative, PromptSpec.model_construct(reasoning_tokens=0)
    )
    assert bias is None
    assert "' 1', ' 0'" in note


def test_probe_judge_matches_audit_scores_and_stores_no_states(audit):
    probe_fits, texts = audit._analysis.probe_fits, make_sentences(60, 0)
    final_probe, calibration = (
        probe_fits.repair.linear_model,
        audit.repairs.scored["probe"].calibration,
    )
    scores = [*probe_fits.state_loaders.values()][
        final_probe.location_index
    ]() @ final_probe.weights + final_probe.intercept
    initial_bytes = sum(path.stat().st_size for path in audit.folder.glob("readings/*.safetensors"))
    verdicts = list(Judge(audit.folder / "probe.safetensors", store=audit.folder)(texts))
    assert [verdict.verdict for verdict in verdicts] == (scores > final_probe.threshold).tolist()
    log_odds = [np.log(verdict.probability / (1 - verdict.probability)) for verdict in verdicts]
    assert log_odds == pytest.approx(calibration.slope * scores + calibration.intercept, abs=0.01)
    final_bytes = sum(path.stat().st_size for path in audit.folder.glob("readings/*.safetensors"))
    assert 0 < final_bytes - initial_bytes < 1000


def test_judge_accepts_equivalent_models_and_rejects_others(model, audit, tmp_path):
    expected = Judge(audit.folder)("the city").margin
    for equivalent_model in (
        (model, make_tiny_tokenizer()),
        save_tiny_model(tmp_path / "copy", model),
    ):
        assert Judge(audit.folder, model=equivalent_model)("the city").margin == pytest.approx(
            expected, abs=1e-4
        )
    other_model, other_tokenizer = (
        make_answering_model(seed=1),
        make_tiny_tokenizer("{{ messages[0].content }}\n"),
    )
    for mismatched_options, expected_values in (
        ({"model": (other_model, make_tiny_tokenizer())}, ["margins"]),
        ({"model": (model, other_tokenizer)}, ["margins"]),
        ({"model": save_tiny_model(tmp_path / "other", other_model)}, ["revision", "'files:"]),
        ({"dtype": "bfloat16"}, ["precision", "'bfloat16'", "'float32'"]),
    ):
        with expect_error(*expected_values):
            Judge(audit.folder, **mismatched_options)
