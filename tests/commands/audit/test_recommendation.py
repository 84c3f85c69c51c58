"""The recommended repair, its command, its gate and its printed rule."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from support.command import run_cli
from support.mock_server import MODEL
from support.synthetic_margins import (
    OFFSET,
    make_biased_server,
    make_margin_table,
    make_spam_table,
    make_statement_rows,
)
from support.tiny_models import make_answering_model, make_tiny_tokenizer, save_tiny_model

import yeasayer
from yeasayer.commands.audit.result.rule_text import describe_threshold_rule


@pytest.fixture(autouse=True)
def enter_working_directory(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def analyze_table(table, **options):
    return yeasayer.analyze(table, progress=False, **options)


def make_states(table, separation=5.0):
    states = np.random.default_rng(1).normal(size=(table.height, 1, 4))
    states[:, 0, 0] += separation * table["label"].to_numpy()
    return states


def run_command(command):
    """Run the printed `command`, and return its verdicts."""
    program, *arguments = shlex.split(command)
    completed = run_cli(*arguments)
    assert (program, completed.status) == ("yeasayer", 0), completed.err
    return pl.read_csv(arguments[-1])["verdict"]


def test_recommendation_is_the_cheapest_adequate_repair():
    table = make_margin_table(600, gap=3)
    centered = table.with_columns(margin=pl.col("margin") - OFFSET)
    weak = make_margin_table(600, gap=1)
    assert analyze_table(centered).recommendation.repair == "none"
    assert analyze_table(table, states=make_states(table, 3)).recommendation.repair == "threshold"
    recommendation = analyze_table(weak, states=make_states(weak)).recommendation
    assert recommendation.repair == "probe"
    assert recommendation.fold_counts == {"probe": 10}
    assert recommendation.recall.value > 0.95


@pytest.mark.parametrize("gap", [-2, 0.5])
def test_text_classifier_is_recommended_when_it_matches_the_probe(gap):
    table = make_spam_table(gap=gap)
    recommendation = analyze_table(table, states=make_states(table, 8), out="run").recommendation
    assert recommendation.repair == "text-classifier"
    assert recommendation.text_classifier_suffices
    assert (run_command(recommendation.command) == table["label"]).all()


def make_reply_table(replies):
    """Return a table with no margins, whose reply is `replies[label]` and whose text is a cue."""
    table = make_spam_table()
    return table.select("label", "statement", text=table["label"].replace_strict(replies))


@pytest.mark.parametrize("replies", [{True: "YES", False: "YES"}, {True: "YES", False: "Unsure"}])
def test_text_classifier_is_recommended_when_replies_have_no_margins(replies):
    table = make_reply_table(replies)
    table.write_csv("replies.csv")
    result = analyze_table("replies.csv", answers="YES,NO", out="run")
    assert result.recommendation.fold_counts == {"text-classifier": 10}
    assert result.repairs.scored["text-classifier"].change.value == pytest.approx(0.5)
    assert (run_command(result.recommendation.command) == table["label"]).all()


def test_replies_without_margins_are_kept_when_they_match_the_text_classifier():
    result = analyze_table(make_reply_table({True: "YES", False: "NO"}))
    assert result.recommendation.repair is None
    assert "replies" in result.recommendation.explanation


def test_text_classifier_uses_probe_c():
    table = make_spam_table()
    weak, strong = (
        analyze_table(table, probe_c=c).table["text-classifier_score"] for c in (0.01, 10)
    )
    assert weak.std() < strong.std() / 10


def test_explanation_names_the_text_classifier_when_a_threshold_is_as_good():
    recommendation = analyze_table(make_spam_table(gap=8)).recommendation
    assert recommendation.repair == "threshold"
    assert "text-classifier" in recommendation.explanation


def test_explanation_gives_the_precision_when_it_is_low():
    recommendation = analyze_table(make_margin_table(2000, rate=0.03, gap=3)).recommendation
    assert recommendation.precision.value < 0.5
    assert f"{recommendation.precision.value:.0%}" in recommendation.explanation


def test_nothing_is_recommended_when_no_repair_beats_chance():
    result = analyze_table(make_margin_table(300, gap=0), out="run")
    assert (result.recommendation.repair, result.recommendation.command) == (None, None)


def test_explanation_gives_the_class_size_when_positives_are_too_few():
    result = analyze_table(make_margin_table(150, rate=0.04, gap=0.5))
    assert result.recommendation.repair is None
    assert "6" in result.recommendation.explanation.split()


def test_promised_accuracy_is_discounted_when_repairs_tie():
    shortfalls = []
    for seed in range(8):
        table = make_margin_table(100, gap=1.5, seed=seed)
        result = analyze_table(table, states=make_states(table, 1.5))
        own_accuracy = result.repairs.scored[result.recommendation.repair].balanced_accuracy
        shortfalls.append(own_accuracy.value - result.recommendation.balanced_accuracy.value)
    assert min(shortfalls) >= 0 < max(shortfalls)


def test_replies_are_kept_when_they_beat_every_repair():
    table = make_margin_table(300, gap=1)
    table = table.with_columns(text=table["label"].replace_strict({True: "YES", False: "NO"}))
    recommendation = analyze_table(table, margin_column="margin").recommendation
    assert recommendation.repair is None
    assert "replies" in recommendation.explanation


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"min_precision": 0.8}, "certified"),
        ({"target_fpr": 0.1}, "target-fpr"),
        ({"min_precision": 0.9999}, None),
    ],
)
def test_recommendation_follows_the_requested_guarantee(options, expected):
    result = analyze_table(make_margin_table(600, gap=3), **options)
    assert result.recommendation.repair == expected
    assert (result.gate_failure is None) == (expected is not None)


def test_selection_inside_a_fold_does_not_depend_on_its_labels():
    table = make_spam_table(gap=1).with_columns(language=pl.int_range(pl.len()) % 2)
    options = {"states": make_states(table, 1), "segment": "language"}
    result = analyze_table(table, **options)
    fold_mask = (result.table["fold"] == 3).to_numpy()
    flipped = analyze_table(table.with_columns(label=pl.col("label") ^ fold_mask), **options)
    for name in ("threshold", "segment-thresholds", "text-classifier", "probe"):
        verdicts, flipped_verdicts = (
            audit._analysis.repair_evaluations[name].predict_training_trials(3)[~fold_mask]
            for audit in (result, flipped)
        )
        assert verdicts.tolist() == flipped_verdicts.tolist(), name


def test_command_runs_when_paths_need_quoting_and_the_file_has_no_header():
    table = make_margin_table(200, gap=1)
    table.write_csv("it's data.csv", include_header=False)
    np.save("-states.npy", make_states(table))
    result = analyze_table("it's data.csv", states="-states.npy", columns="label,margin,group")
    assert result.recommendation.command is None
    result.save("my run")
    assert (run_command(result.recommendation.command) == table["label"]).mean() > 0.95
    stored = json.loads(Path("my run/result.json").read_text())["recommendation"]
    assert stored["command"] == result.recommendation.command


@pytest.mark.parametrize("is_main_a_file", [True, False])
def test_command_names_the_audited_rows_when_there_is_a_test_file(is_main_a_file):
    for seed, filename in enumerate(("main.csv", "test.csv")):
        pl.DataFrame(make_statement_rows(60, seed=seed)).drop("group").write_csv(filename)
    source = "main.csv" if is_main_a_file else pl.read_csv("main.csv")
    with make_biased_server() as server:
        result = yeasayer.audit(
            MODEL, source, test="test.csv", server=server.url, out="run", progress=False
        )
    expected = "main.csv" if is_main_a_file else "run/trials.parquet"
    assert shlex.split(result.recommendation.command)[3] == expected


def test_shared_command_runs_without_absolute_paths(tmp_path, monkeypatch):
    make_margin_table(200).rename({"margin": "score"}).write_csv(tmp_path / "data.csv")
    result = analyze_table(tmp_path / "data.csv", margin_column="score", out=tmp_path / "run")
    expected = run_command(result.recommendation.command)
    for name in ("result.json", "report.html"):
        assert str(tmp_path) not in (tmp_path / "run" / name).read_text()
    monkeypatch.chdir(tmp_path)
    assert (run_command(result.to_dict()["recommendation"]["command"]) == expected).all()


@pytest.mark.parametrize("kind", ["pairs", "inverted", "named"])
def test_command_scores_labels_when_it_reads_stored_trials(kind):
    table = make_margin_table(200, gap=4)
    names = {"pairs": ["B", "A"], "inverted": ["true", "false"], "named": ["ham", "spam"]}[kind]
    labels = pl.Series(names)[table["label"].cast(pl.Int8)]
    table, options = table.with_columns(label=labels), {"positive": names[1]}
    if kind == "pairs":
        table, options = table.with_columns(swapped_margin=2 * OFFSET - pl.col("margin")), {}
    elif kind == "named":
        table, options["label"] = table.rename({"label": "truth"}), "truth"
    arguments = shlex.split(analyze_table(table, out="run", **options).recommendation.command)[1:]
    assert "run/trials.parquet" in arguments
    report = json.loads(run_cli(*arguments, "--json").out)
    assert report["evaluation"]["balanced_accuracy"]["value"] > 0.9
    assert any("optimistic" in note for note in report["notes"])


def test_command_reads_all_input_rows_when_the_rule_needs_their_states(tmp_path):
    table = make_margin_table(200, gap=1)
    np.save("states.npy", make_states(table))
    table.write_csv("data.csv")
    in_memory = analyze_table(table, states="states.npy", limit=150, out="in-memory")
    assert shlex.split(in_memory.recommendation.command)[3] == "FILE"

    sample = analyze_table("data.csv", states="states.npy", limit=150, out=tmp_path / "run")
    Path("run").symlink_to(tmp_path / "run")
    shared_command = sample.to_dict()["recommendation"]["command"]
    assert (run_command(shared_command) == table["label"]).mean() > 0.95


def test_command_names_the_server_only_on_this_machine(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "secret-value")
    rows = make_statement_rows(60)
    with make_biased_server() as server:
        options = {"server": server.url, "api_key_env": "JUDGE_KEY", "max_new_tokens": 0}
        result = yeasayer.audit(MODEL, rows, out="run", progress=False, **options)
        assert "--api-key-env JUDGE_KEY" in result.recommendation.command
        verdicts = run_command(result.recommendation.command)
        assert server.url not in Path("run/result.json").read_text()
    assert (verdicts == pl.DataFrame(rows)["label"]).mean() > 0.9


def test_every_scored_repair_applies_when_no_threshold_is_offered():
    table = make_spam_table(gap=0.15)
    np.save("states.npy", make_states(table, 0))
    table.write_csv("data.csv")
    repairs = analyze_table("data.csv", states="states.npy", out="run").repairs
    assert repairs.no_threshold is not None
    for name, repair in repairs.scored.items():
        if repair.threshold is not None:
            assert yeasayer.Judge("run", repair=name).report().threshold == repair.threshold


def test_gate_fails_when_its_rule_is_not_saved():
    table = make_spam_table(gap=0)
    failed = analyze_table(table, fail_under=0.3, out="failed")
    assert "--fail-on recommendation" in failed.gate_failure
    assert failed.recommendation.command is None
    passed = analyze_table(table, fail_under=0.9, fail_on="recommendation", out="passed")
    assert passed.gate_failure is None
    assert run_command(passed.recommendation.command).len() == table.height
    noise = analyze_table(table.drop("statement"), fail_under=0.3, fail_on="recommendation")
    assert noise.recommendation.explanation.removesuffix(".") in noise.gate_failure


def test_printed_rule_gives_the_margins_of_judge():
    model, tokenizer = make_answering_model(words=("Yes", "yes", "No", "no")), make_tiny_tokenizer()
    rows = [{"statement": f"the city {index}", "label": index % 2} for index in range(12)]
    options = {"answers": "Yes,No", "prompt": "{statement}", "max_new_tokens": 0}
    directory = save_tiny_model(Path("model"), model)
    result = yeasayer.audit(
        directory, rows, states=False, controls=False, out="run", progress=False, **options
    )
    threshold = result.repairs.scored["threshold"].threshold
    rule = describe_threshold_rule(result, threshold)
    prompt_ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": "one word"}], add_generation_prompt=True
    )["input_ids"]

    @torch.no_grad()
    def compute_log_probability(description):
        terms = []
        for ids in map(json.loads, re.findall(r"\[[\d, ]+\]", description)):
            logits = model(torch.tensor([prompt_ids + ids])).logits[0, len(prompt_ids) - 1 : -1]
            terms.append(logits.log_softmax(-1)[range(len(ids)), ids].sum())
        return float(torch.stack(terms).logsumexp(0))

    positive, negative = map(compute_log_probability, rule.split("; "))
    verdict = yeasayer.Judge("run", repair="threshold")("one word")
    assert positive - negative == pytest.approx(verdict.margin, abs=1e-4)
    assert float(re.search(r"> (\S+)\. ", rule)[1]) == threshold
