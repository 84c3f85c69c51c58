"""A cached run loads no backend, unless something that could change an output has changed."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.tiny_models import (
    CHAT_TEMPLATE,
    make_tiny_model,
    make_tiny_tokenizer,
    save_tiny_model,
)

import yeasayer
from yeasayer.backends import environment, factory
from yeasayer.core.answers import Answers
from yeasayer.core.request import Request
from yeasayer.core.steering import ActivationEdit, Steering
from yeasayer.storage.run_directory import RunDirectory

ROWS = [{"claim": f"Claim {index}", "label": index % 2} for index in range(12)]
OPTIONS = {"controls": False, "max_new_tokens": 0, "exact_answers": True, "progress": False}
OTHER_TEMPLATE = f"Read this. {CHAT_TEMPLATE}"


@pytest.fixture(name="model")
def save_model(tmp_path):
    return Path(save_tiny_model(tmp_path / "model", make_tiny_model()))


def collect(model, out, rows=ROWS, **options):
    """Return the collection, and whether the call created the real backend."""
    with mock.patch.object(
        factory, "_create_local_backend", wraps=factory._create_local_backend
    ) as create:
        collection = yeasayer.collect(model, rows, out=out, **OPTIONS | options)
    return collection, create.called


def assert_same_outputs(actual, expected, tolerance=1e-4):
    assert actual.outputs.keys == expected.outputs.keys
    assert actual.setup.repairs == expected.setup.repairs
    np.testing.assert_allclose(actual.outputs.margins, expected.outputs.margins, atol=tolerance)


def test_cached_audit_imports_no_model_library_and_gives_the_same_result(model, tmp_path):
    encoder = save_tiny_model(tmp_path / "encoder", make_tiny_model(), make_tiny_tokenizer(None))
    options = {"encoder": encoder, "out": str(tmp_path / "run"), "max_new_tokens": 2, "limit": 20}
    expected = yeasayer.audit(model, "facts", progress=False, **options).to_dict()
    code = (
        f"import json, sys, yeasayer; sys.path[:] = {sys.path!r};"
        f"result = yeasayer.audit({str(model)!r}, 'facts', **{options!r});"
        "print(json.dumps([result.to_dict(), [*sys.modules]]))"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    actual, module_names = json.loads(process.stdout)
    assert {"torch", "transformers", "sentence_transformers"}.isdisjoint(module_names)
    assert actual == expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_replayed_call_equals_a_call_without_memo(model, tmp_path, dtype):
    expected, _ = collect(model, None, dtype=dtype)
    collect(model, tmp_path / "run", dtype=dtype)
    actual, is_loaded = collect(model, tmp_path / "run", dtype=dtype)
    assert not is_loaded
    assert actual.setup == expected.setup
    assert_same_outputs(actual, expected)


@pytest.mark.parametrize(
    "change", ["weights", "template", "rows", "option", "format", "dtype", "shards", "memo"]
)
def test_change_gives_the_outputs_of_a_new_run(model, tmp_path, change):
    run, rows = tmp_path / "run", ROWS
    collect(model, run)
    options = {
        "option": {"chat_template": OTHER_TEMPLATE},
        "format": {"format": "completion"},
        "dtype": {"dtype": "float16"},
    }.get(change, {})
    if change == "weights":
        make_tiny_model(seed=1).save_pretrained(model)
    elif change == "template":
        make_tiny_tokenizer(OTHER_TEMPLATE).save_pretrained(model)
    elif change == "rows":
        rows = [*ROWS[:-1], {"claim": "Another claim", "label": 1}]
    elif change == "shards":
        shutil.rmtree(run / "readings")
    elif change == "memo":
        for path in run.glob("prepared/*"):
            path.write_bytes(path.read_bytes()[:-9])
    actual, is_loaded = collect(model, run, rows, **options)
    assert is_loaded
    # The two runs batch their requests differently, which changes the rounding of float16.
    tolerance = 0.02 if change == "dtype" else 1e-4
    assert_same_outputs(actual, collect(model, None, rows, **options)[0], tolerance)


def test_edited_template_in_the_hub_cache_is_noticed(model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    commit, run = "0" * 40, tmp_path / "run"
    snapshot = shutil.copytree(model, tmp_path / "models--owner--name" / "snapshots" / commit)
    original, _ = collect("owner/name", run, revision=commit)
    assert not collect("owner/name", run, revision=commit)[1]
    make_tiny_tokenizer(OTHER_TEMPLATE).save_pretrained(snapshot)
    actual, _ = collect("owner/name", run, revision=commit)
    assert set(actual.outputs.keys).isdisjoint(original.outputs.keys)


def test_new_library_version_or_visible_gpu_loads_the_backend(model, tmp_path, monkeypatch):
    collect(model, run := tmp_path / "run")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert [collect(model, run)[1] for _ in range(2)] == [True, False]
    (tmp_path / "site" / "tokenizers-99.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    uncached_function = environment._describe_installed_code.__wrapped__
    monkeypatch.setattr(environment, "_describe_installed_code", uncached_function)
    assert [collect(model, run)[1] for _ in range(2)] == [True, False]


def test_steering_vectors_with_the_same_repr_have_different_keys(model, tmp_path):
    (run_directory := RunDirectory(tmp_path / "run")).initialize_directory()
    vectors = np.zeros((2, make_tiny_model().config.hidden_size))
    vectors[1, 10] = 1
    keys = set()
    for vector in vectors:
        request = Request("?", Answers(), steering=Steering((ActivationEdit("state", 1, vector),)))
        backend = factory.create_backend(model, memo=run_directory.memo)
        with np.printoptions(threshold=1):
            keys.add(backend.prepare_requests([request])[0].cache_key)
    assert len(keys) == 2


def test_template_warning_is_repeated_once_in_a_cached_run(model, tmp_path, caplog):
    turns = [("user", "Hello"), ("assistant", "Hi"), ("user", "Claim {}")]
    rows = [
        {
            "chat": [{"role": role, "content": text.format(index)} for role, text in turns],
            "label": 1,
        }
        for index in range(2)
    ]
    options = {"messages": "chat", "chat_template": "{{ messages[-1].content }}", "labelled": False}
    for expected in (True, False):
        caplog.clear()
        assert collect(model, tmp_path / "run", rows, **options)[1] == expected
        assert sum("only some turns" in message for message in caplog.messages) == 1


def test_rejected_command_creates_no_directory(model, tmp_path):
    with pytest.raises(yeasayer.InputError, match="must select layers"):
        collect(model, tmp_path / "run", layers="99")
    assert not (tmp_path / "run").exists()
