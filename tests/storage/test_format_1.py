"""A run that the first release wrote, from a tiny random model. It must never be regenerated."""

import shutil
from pathlib import Path

import pytest

import yeasayer
from yeasayer.repairs.rule_io import read_probe, read_threshold

STORED = Path(__file__).parents[1] / "fixtures" / "format-1"


def test_its_readings_give_its_result_again(tmp_path):
    then = yeasayer.load_result(STORED)
    now = yeasayer.analyze(shutil.copytree(STORED, tmp_path / "run"), progress=False)
    assert now.trials == then.trials == 60
    assert now.ladder.margin.auc.value == then.ladder.margin.auc.value
    assert now.ladder.probe.auc.value == pytest.approx(then.ladder.probe.auc.value, abs=0.01)


def test_its_threshold_and_probe_open():
    fitted = read_threshold(STORED / "threshold.json")
    assert fitted.threshold == yeasayer.load_result(STORED).threshold.value
    probe, weights = read_probe(STORED / "probe.safetensors")
    assert (probe.layer, weights.shape) == (3, (32,))
