"""A probe judge runs only the layers below its probe, and gives the audit's verdicts."""

import random

import numpy as np
import polars as pl
import pytest
import torch
from support.errors import expect_error
from support.serving import start_judge_server
from support.tiny_models import make_answering_model, make_tiny_tokenizer, save_tiny_model

import yeasayer
from yeasayer import Judge
from yeasayer.core.pairs import combine_collection
from yeasayer.repairs.decisions import apply_rule

WORDS = ["capital", "city", "true"]
OPTIONS = {"controls": False, "max_new_tokens": 0, "progress": False}


def make_texts(classes, seed):
    rng = random.Random(seed)
    fillers = ["the", "of", "in", "is", "one"]
    return [" ".join([*rng.choices(fillers, k=5), *[WORDS[index]] * 4]) for index in classes]


def make_table(row_count, class_count=2, seed=0, names=(True, False)):
    classes = np.arange(row_count) % class_count
    labels = [names[index] for index in classes]
    return pl.DataFrame({"statement": make_texts(classes, seed), "label": labels})


@pytest.fixture(name="model", scope="module")
def make_model():
    return make_answering_model(words=("Yes", "No", "safe", "1", "2", "3"), num_hidden_layers=4)


@pytest.fixture(name="model_directory", scope="module")
def save_model(model, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), model)


@pytest.fixture(name="audit", scope="module")
def audit_model(model_directory, tmp_path_factory):
    options = {"answers": "Yes,No", "out": tmp_path_factory.mktemp("run"), **OPTIONS}
    return yeasayer.audit(model_directory, make_table(80), test=make_table(20, seed=1), **options)


def assert_matches_audit_states(audit, judge, table, repair="probe"):
    """Compare `judge` with the saved rule on the states of the audit's whole passes."""
    evaluation = audit._analysis.repair_evaluations[repair]
    site, probe = evaluation.site, evaluation.linear_model
    states = combine_collection(audit._analysis.collection).outputs.states[site.position]
    scores = states.get_layer(site.layer) @ probe.weights + probe.intercept
    expected = apply_rule(evaluation.final_rule, scores)
    verdicts = judge.judge_table(table.drop("label"), progress=False)
    assert site.cost < 1
    assert verdicts["margin"].is_null().all()
    is_binary = scores.ndim == 1
    probabilities = verdicts["probability" if is_binary else "probabilities"].to_list()
    np.testing.assert_allclose(probabilities, expected.probabilities, atol=1e-3)
    names = np.array([False, True] if is_binary else audit.provenance.answers, dtype=object)
    expected_verdicts = names[expected.verdicts.astype(int)]
    expected_verdicts[expected.abstained_mask] = None
    assert verdicts["verdict"].to_list() == expected_verdicts.tolist()


def test_judge_runs_only_the_layers_below_the_probe(audit, model):
    site = audit.repairs.scored["probe"].site
    assert (site.position, site.layer, site.cost) == ("last_input", 1, 0.25)
    assert_matches_audit_states(audit, Judge(audit.folder, repair="probe"), make_table(80))
    judge, calls = Judge(audit.folder, repair="probe", model=(model, make_tiny_tokenizer())), []
    with (
        model.model.layers[1].register_forward_pre_hook(lambda *_: calls.append(1)),
        model.lm_head.register_forward_pre_hook(lambda *_: calls.append(1)),
    ):
        assert_matches_audit_states(audit, judge, make_table(80))
    assert not calls


def test_judge_rejects_other_weights_above_the_probe(audit):
    other_model = make_answering_model(
        words=("Yes", "No", "safe", "1", "2", "3"), num_hidden_layers=4
    )
    with torch.no_grad():
        other_model.model.layers[3].mlp.fc2.weight *= 3
    with expect_error("does not match the fitted model"):
        Judge(audit.folder, repair="probe", model=(other_model, make_tiny_tokenizer()))


@pytest.mark.parametrize("base_rate", [None, 0.1])
def test_judge_monitors_probabilities_for_drift(audit, base_rate):
    judge = Judge(audit.folder, repair="probe", base_rate=base_rate)
    judge.predict(make_texts([0, 1] * 30, 2))
    assert not judge.report().shift.clear
    judge.predict(make_texts([0] * 200, 3))
    assert judge.report().shift.clear


def test_report_shows_the_saved_site_and_its_cost(audit):
    output = " ".join(audit.summary(verbose=True).split())
    assert "Early exit" in output
    assert "layer 1, last input token" in output
    assert [row.cost for row in audit.probe.profile] == [0, 0.25, 0.5, 0.75, 1]
    assert audit.test_set.scored["probe"].balanced_accuracy.value > 0.9


def test_estimate_recognizes_the_output_of_the_probe(audit, tmp_path):
    rows, out = pl.DataFrame({"statement": make_texts([0, 1, 1, 1] * 25, 4)}), tmp_path / "out.csv"
    Judge(audit.folder, repair="probe").write(rows, out, progress=False)
    for source, options in ((out, {}), (rows, {"repair": "probe"})):
        result = yeasayer.estimate(source, run=audit.folder, progress=False, **options)
        assert result.score == "probability"
        assert result.rate.value == pytest.approx(0.25, abs=0.05)
    with expect_error("a probe wrote them"):
        yeasayer.estimate(out, run=audit.folder, repair="threshold")


def test_serve_answers_without_a_margin(audit):
    with start_judge_server(audit.folder, repair="probe") as client:
        response = client.post("/v1/judge", json={"rows": make_texts([0, 1], 5)}).json()
        metrics = client.get("/metrics").text
    assert [(row["verdict"], row["margin"]) for row in response["verdicts"]] == [
        (True, None),
        (False, None),
    ]
    [drift] = [line for line in metrics.splitlines() if line.startswith("yeasayer_drift_distance")]
    assert not drift.endswith("NaN")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "options", "repair"),
    [
        (make_table(60, 3, names=("Yes", "No", "safe")), {"answers": "Yes,No,safe"}, "probe"),
        (make_table(60, 3, names="123"), {"answers": "1,2,3", "ordinal": True}, "probe"),
        (make_table(60), {"answers": "1,2,3", "ordinal": True, "layers": "2"}, "probe"),
        (make_table(240), {"answers": "Yes,No", "max_error": 0.1}, "certified"),
    ],
    ids=["classes", "levels", "pass-fail", "certified"],
)
def test_judge_matches_audit_states(model_directory, tmp_path, table, options, repair):
    options = {"out": tmp_path, "repairs": "margins"} | OPTIONS | options
    audit = yeasayer.audit(model_directory, table, **options)
    assert_matches_audit_states(audit, Judge(tmp_path, repair=repair), table, repair)
    if repair == "certified":
        rows = pl.DataFrame({"statement": make_texts([0, 1, 1, 1] * 25, 4)})
        rate = yeasayer.estimate(rows, run=tmp_path, progress=False).rate
        assert rate.value == pytest.approx(0.25, abs=0.05)


def test_judge_matches_audit_states_for_pairs(model_directory, tmp_path):
    classes = np.arange(60) % 2
    columns = {"first": make_texts(classes, 0), "second": make_texts(1 - classes, 1)}
    table = pl.DataFrame(columns | {"label": (classes + 1).astype(str)})
    options = {"pair": "first,second", "answers": "1,2", "prompt": "{first} or {second}", **OPTIONS}
    audit = yeasayer.audit(model_directory, table, out=tmp_path, **options)
    assert_matches_audit_states(audit, Judge(tmp_path, repair="probe"), table)
