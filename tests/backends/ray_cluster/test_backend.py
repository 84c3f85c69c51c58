"""An audit on a real local Ray cluster with two workers, compared with a single process."""

import json
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import ray
from support.clusters import PoolMonitor, assert_outputs_match, use_test_token
from support.command import run_cli
from support.tiny_models import make_answering_model, save_tiny_model

import yeasayer
from yeasayer.storage.run_directory import RunDirectory

AUDIT_OPTIONS = {"limit": 48, "max_new_tokens": 2, "controls": False, "progress": False}
AUDIT_FLAGS = ["--limit", 48, "--max-new-tokens", 2, "--no-controls", "--json"]


@pytest.fixture(scope="module", name="model")
def save_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), make_answering_model())


@pytest.fixture(autouse=True)
def _set_token():
    with use_test_token():
        yield


@pytest.mark.parametrize("kill_worker", [pytest.param(False, marks=pytest.mark.slow), True])
def test_audit_on_ray_matches_single_process(model, tmp_path, monkeypatch, caplog, kill_worker):
    expected = yeasayer.collect(model, "facts", **AUDIT_OPTIONS).outputs
    monitor = PoolMonitor(monkeypatch, kill_worker)
    monkeypatch.setattr(ray, "init", init := Mock(wraps=ray.init))
    result = run_cli(
        "audit", model, "facts", *AUDIT_FLAGS, "--out", tmp_path, "--ray", "local", "--workers", 2
    )

    assert result.status == 0, result.err
    assert init.call_count == 1
    assert json.loads(result.out)["trials"] == 48
    monitor.assert_work_was_distributed(kill_worker, caplog)
    actual = RunDirectory.from_existing(str(tmp_path)).load_collection().outputs
    assert expected.margins.std() > 0.01
    np.testing.assert_allclose(actual.margins, expected.margins, atol=1e-3, rtol=0)
    assert expected.arrays.keys() > expected.states.keys()
    assert_outputs_match(actual, expected)

    assert not ray.is_initialized()
    assert not psutil.wait_procs(monitor.processes, timeout=60)[1]

    # All outputs are cached, so neither backend runs inference.
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("a cluster was started"))
    for options in ({"ray": "local", "workers": 2}, {}):
        cached = yeasayer.collect(model, "facts", out=tmp_path, **AUDIT_OPTIONS, **options)
        np.testing.assert_array_equal(cached.outputs.margins, actual.margins)
