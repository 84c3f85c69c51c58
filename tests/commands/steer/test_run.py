"""Compare steered forward passes with reference hooks and closed-form results."""

import json

import numpy as np
import polars as pl
import pytest
import torch
from support.command import run_cli
from support.errors import expect_error
from support.mock_server import MODEL as SERVED_MODEL
from support.mock_server import MockServer
from support.reference_model import (
    compute_answer_logprobs,
    render_reference_prompt,
    run_reference_forward,
)
from support.tiny_models import (
    make_answering_model,
    make_tiny_model,
    make_tiny_tokenizer,
    save_tiny_model,
)

import yeasayer
from yeasayer.core.collection import InferenceSettings

ROWS = [
    {"statement": f"{index} is {'odd' if index % 2 else 'even'}.", "label": index % 2}
    for index in range(40)
]
ANSWER_OPTIONS = {"answers": "Yes,No", "exact_answers": True}
TASK = yeasayer.load_task(ROWS, **ANSWER_OPTIONS)
MODEL, TOKENIZER = make_answering_model(), make_tiny_tokenizer()
TOKEN_IDS = {
    request.name: TOKENIZER.encode(
        render_reference_prompt(TOKENIZER, request), add_special_tokens=False
    )
    for request in InferenceSettings(source={}).build_requests(TASK)
}


def run_steer(**options):
    return yeasayer.steer(
        (MODEL, TOKENIZER), ROWS, random=1, progress=False, **ANSWER_OPTIONS, **options
    )


def compute_training_states(result, layer):
    """Return the training trials' reference states, their labels, and the states' total SD."""
    trials = [trial for trial in TASK.trials if trial.id not in result.table["id"]]
    states = np.array(
        [run_reference_forward(MODEL, TOKEN_IDS[trial.id])[1][layer] for trial in trials],
        dtype=float,
    )
    return states, np.array([trial.label for trial in trials]), np.sqrt(states.var(0).sum())


def test_steer_preserves_margins_when_strength_is_zero():
    result = run_steer(strengths=[4], layer=2)
    max_change_expression = (pl.col("margin") - pl.col("unsteered_margin")).abs().max()
    max_changes = (
        result.table.filter(draw=0).group_by("direction", "strength").agg(max_change_expression)
    )
    assert max_changes.height == 10
    for _, strength, max_change in max_changes.iter_rows():
        assert max_change > 1e-3 if strength else max_change < 1e-5


def test_steer_matches_reference_hook_at_middle_layer():
    result = run_steer(directions=["mean_difference"], strengths=[-3], layer=2)
    states, labels, total_sd = compute_training_states(result, 2)
    difference = states[labels].mean(0) - states[~labels].mean(0)
    steering_vector = torch.tensor(-3 * total_sd * difference / np.linalg.norm(difference))

    def add_steering_vector(_, __, output):
        output[0, -1] += steering_vector

    steered_rows = result.table.filter(direction="mean_difference", strength=-3)
    with MODEL.model.layers[1].register_forward_hook(add_steering_vector):
        logprob_pairs = [
            compute_answer_logprobs(MODEL, TOKENIZER, TOKEN_IDS[trial_id], TASK.prompt.answers)
            for trial_id in steered_rows["id"]
        ]
    expected_margins = [positive - negative for positive, negative in logprob_pairs]
    assert steered_rows["margin"].to_list() == pytest.approx(expected_margins, abs=1e-4)
    assert (steered_rows["margin"] - steered_rows["unsteered_margin"]).abs().min() > 1e-2


def test_readout_direction_shifts_margins_linearly_at_last_layer():
    result = run_steer(directions=["readout"], strengths=[-2, 0.5], layer=-1)
    yes_id, no_id = (TOKENIZER.encode(word, add_special_tokens=False)[0] for word in ("Yes", "No"))
    readout = (MODEL.lm_head.weight[yes_id] - MODEL.lm_head.weight[no_id]).detach().numpy()
    *_, total_sd = compute_training_states(result, -1)
    rows = result.table.filter(direction="readout")
    expected = rows["unsteered_margin"] + rows["strength"] * float(
        total_sd * np.linalg.norm(readout)
    )
    assert rows["margin"].to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-4)
    assert result.layer == result.last_layer == 3
    assert [effect.gains.auc.value for effect in result.effects if effect.gains] == [0, 0]


def test_steer_command_saves_loadable_and_exportable_run(tmp_path):
    model, data_path, run_directory = (
        save_tiny_model(tmp_path / "model", MODEL),
        tmp_path / "rows.csv",
        tmp_path / "run",
    )
    pl.DataFrame(ROWS).write_csv(data_path)
    flags = [
        "--answers",
        "Yes,No",
        "--directions",
        "probe,kappa",
        "--random",
        1,
        "--out",
        run_directory,
    ]
    first_command = run_cli("steer", model, data_path, *flags, "--strengths", "-1,1", "--json")
    assert first_command.status == 0
    saved_result = yeasayer.load_result(run_directory)
    assert json.loads(first_command.out) == saved_result.to_dict()
    assert saved_result.comparisons == 4
    assert "Against moving the threshold" in (run_directory / "report.html").read_text()
    exported_names = {path.name for path in saved_result.export(tmp_path / "figures", "svg,csv")}
    assert {"offset_sd.svg", "margin_auc.svg", "gains.csv"} <= exported_names

    second_command = run_cli("steer", model, data_path, *flags, "--strengths", "-1,1")
    assert "take 0 tokens" in second_command.err
    assert "AUC gain" in second_command.out
    audit_command = run_cli("audit", model, data_path, "--out", run_directory)
    assert audit_command.status == 2
    assert all(value in audit_command.err for value in ("(steering)", "--out"))


def test_steer_rejects_audit_directory(tmp_path):
    yeasayer.analyze([row | {"margin": 1.0} for row in ROWS], out=tmp_path, progress=False)
    original_content = (tmp_path / "result.json").read_bytes()
    with expect_error("(audit)", parameter="out"):
        run_steer(out=tmp_path)
    assert (tmp_path / "result.json").read_bytes() == original_content


def test_steer_command_rejects_server_before_any_request():
    with MockServer() as server:
        command_result = run_cli("steer", SERVED_MODEL, "facts", "--server", server.url)
        assert not server.calls
    assert command_result.status == 2
    assert all(value in command_result.err for value in ("--server", "to steer"))


def test_steer_rejects_unsupported_model_before_inference(tmp_path):
    with expect_error("'mamba'"):
        yeasayer.steer(
            (make_tiny_model("mamba"), TOKENIZER), ROWS, directions="probe", out=tmp_path
        )
    assert not [*tmp_path.iterdir()]
