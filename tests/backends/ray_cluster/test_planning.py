"""Partitioning, allocation and worker initialization, without a cluster."""

import errno
import os
import shutil
import socket
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.command import run_cli
from support.errors import expect_error
from support.tiny_models import make_tiny_model, make_tiny_tokenizer, save_tiny_model

from yeasayer.backends.factory import create_backend
from yeasayer.backends.huggingface.scheduler import SchedulerConfig
from yeasayer.backends.ray_cluster import backend as backend
from yeasayer.backends.ray_cluster import worker
from yeasayer.backends.ray_cluster.address import check_reachable
from yeasayer.backends.ray_cluster.partitions import split_by_tokens
from yeasayer.backends.ray_cluster.resources import WorkerResources, allocate_worker_resources
from yeasayer.backends.ray_cluster.worker import Worker, initialize_worker
from yeasayer.core.answers import Answers
from yeasayer.core.configs import ModelConfig
from yeasayer.core.errors import ResourceError
from yeasayer.core.request import Request

REQUESTS = [Request(f"Is {number} the capital?", Answers(), states=True) for number in range(6)]


@pytest.fixture(name="model")
def save_model(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "assets")
    return save_tiny_model(tmp_path / "model", make_tiny_model())


def get_cache_keys(backend):
    return [prepared.cache_key for prepared in backend.prepare_requests(REQUESTS)]


@pytest.mark.parametrize("worker_count", [1, 2, 7, 500])
@pytest.mark.parametrize("prompt_count", [1, 3, 2000])
def test_partitions_cover_each_prompt_once_and_occupy_workers(worker_count, prompt_count):
    rng = np.random.default_rng(0)
    partitions = split_by_tokens(
        rng.integers(20, 40, prompt_count), rng.integers(0, 50, prompt_count), worker_count
    )
    assert [index for partition in partitions for index in range(prompt_count)[partition]] == [
        *range(prompt_count)
    ]
    assert all(partition.stop > partition.start for partition in partitions)
    assert len(partitions) >= 0.75 * min(worker_count, prompt_count)


def test_partitions_end_at_passage_boundaries_and_balance_load():
    is_first = np.arange(20_000) % 10 == 0
    token_counts, prefix_lengths = np.where(is_first, 210, 10), np.where(is_first, 30, 230)
    partitions = split_by_tokens(token_counts, prefix_lengths, worker_count=4)
    assert all(is_first[partition.start] for partition in partitions)
    finish_times = np.zeros(4)
    # One worker is three times as slow as the others, and an idle worker takes the next partition.
    for partition in partitions:
        idle_index = finish_times.argmin()
        finish_times[idle_index] += (
            token_counts[partition].sum() + prefix_lengths[partition.start]
        ) * (3 if idle_index == 0 else 1)
    assert finish_times.max() < 1.05 * token_counts.sum() / (3 + 1 / 3)


def test_partitions_are_large_when_common_prefix_is_long():
    token_counts, prefix_lengths = np.full(5000, 20), np.full(5000, 4000)
    assert (
        len(split_by_tokens(token_counts, prefix_lengths, worker_count=2)) * 4000
        < 0.2 * token_counts.sum()
    )


def test_partition_requests_keeps_each_context_contiguous(model):
    requests = [
        Request(f"{context * 40} Is it {number}?", Answers())
        for number in range(5)
        for context in "wxyz"
    ]
    driver = create_backend(model, ModelConfig(ray="local"))
    partitions = driver.partition_requests(driver.prepare_requests(requests), worker_count=4)
    contexts = [{prepared.request.text[0] for prepared in partition} for partition in partitions]
    assert sum(map(len, partitions)) == len(requests)
    assert len(partitions) > 2
    assert all(left.isdisjoint(right) for left, right in pairwise(contexts))


MIXED_NODES = {"head": {}, "a": {"CPU": 64, "GPU": 4}, "b": {"CPU": 16}}


@pytest.mark.parametrize(
    ("worker_count", "device", "expected"),
    [
        (None, None, [WorkerResources("a", 1, 1)] * 4),
        (2, "cuda", [WorkerResources("a", 1, 2)] * 2),
        (5, "cpu", [*[WorkerResources("a", 16, 0)] * 4, WorkerResources("b", 16, 0)]),
        (None, "cpu", [WorkerResources("a", 64, 0), WorkerResources("b", 16, 0)]),
    ],
)
def test_allocation_divides_nodes_among_workers(worker_count, device, expected):
    assert allocate_worker_resources(MIXED_NODES, worker_count, device) == expected


def test_allocation_rejects_workers_beyond_capacity():
    with expect_error("GPU", "workers=5", "workers=4", parameter="workers"):
        allocate_worker_resources(MIXED_NODES, 5, None)
    with expect_error("GPU", parameter="device"):
        allocate_worker_resources({"b": {"CPU": 16}}, None, "cuda")


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"format": "completion"}])
def test_cache_keys_match_single_process(model, options):
    assert get_cache_keys(
        create_backend(model, ModelConfig(ray="auto", **options))
    ) == get_cache_keys(create_backend(model, ModelConfig(**options)))


def test_cache_keys_use_gpu_precision_when_driver_has_no_gpu(model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    driver = create_backend(model, ModelConfig(ray="auto", device="cuda"))
    assert (driver.reduced_precision, driver.can_fall_back) == ("float16-mixed", True)
    driver.set_precision("float16-mixed")
    assert get_cache_keys(driver) == get_cache_keys(
        create_backend(model, ModelConfig(device="cpu", dtype="float16-mixed"))
    )
    assert driver.get_metadata(REQUESTS[0])["device"] == "cuda"
    assert initialize_in_process(Worker(), driver.model_spec).start_requests(
        REQUESTS, get_cache_keys(driver)
    )


def initialize_in_process(instance, model_spec):
    """Run the driver's initialization calls on a worker in this process."""
    names = ("get_version", "find_model_directory", "write_file_chunk", "load_model")
    actor = SimpleNamespace(
        **{name: SimpleNamespace(remote=getattr(instance, name)) for name in names}
    )
    calls, reply = initialize_worker(actor, model_spec, "cpu"), None
    try:
        while True:
            reply = calls.send(reply)
    except StopIteration:
        return instance


class RelocatedWorker(Worker):
    """A worker whose node has the contents of `model_directory` at the driver's model path."""

    def __init__(self, model_directory):
        super().__init__()
        self.model_directory, self.received_filenames = str(model_directory), set()

    def find_model_directory(self, model):
        return super().find_model_directory(replace(model, name=self.model_directory))

    def write_file_chunk(self, model, name, *arguments):
        self.received_filenames.add(name)
        return super().write_file_chunk(model, name, *arguments)


def test_worker_receives_copy_when_local_weights_differ(model, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "_FILE_CHUNK_BYTES", 10_000)
    Path(model, ".env").write_text("SECRET=1")
    other_model = save_tiny_model(tmp_path / "other", make_tiny_model(seed=1))
    driver, local_backend = create_backend(model, ModelConfig(ray="auto")), create_backend(model)
    instance = initialize_in_process(RelocatedWorker(other_model), driver.model_spec)
    assert "model.safetensors" in instance.received_filenames
    assert ".env" not in instance.received_filenames
    expected = {
        prepared.cache_key: output.log_positive
        for batch in local_backend.run_requests(local_backend.prepare_requests(REQUESTS))
        for prepared, output in batch
    }
    for key, output in instance.start_requests(REQUESTS, get_cache_keys(driver)):
        assert output.log_positive == pytest.approx(expected[key], abs=1e-5)

    assert not initialize_in_process(
        RelocatedWorker(other_model), driver.model_spec
    ).received_filenames
    assert not initialize_in_process(RelocatedWorker(model), driver.model_spec).received_filenames
    [config_path] = (tmp_path / "assets").rglob("config.json")
    config_path.write_text(config_path.read_text() + "damage")
    assert initialize_in_process(RelocatedWorker(other_model), driver.model_spec).received_filenames


def test_worker_loads_only_layers_below_exit_layer(model):
    driver = create_backend(model, ModelConfig(ray="auto"))
    requests = [replace(request, exit_layer=1) for request in REQUESTS]
    cache_keys = [prepared.cache_key for prepared in driver.prepare_requests(requests)]
    instance = initialize_in_process(Worker(), driver.model_spec)
    outputs = dict(instance.start_requests(requests, cache_keys))
    [runner] = instance._backend._runners.values()
    assert len(runner.model.base_model.layers) == 1
    assert "model" not in vars(instance._backend.checkpoint)
    expected_outputs = dict(instance.start_requests(REQUESTS, get_cache_keys(driver)))
    for key, expected_key in zip(cache_keys, get_cache_keys(driver), strict=True):
        expected = expected_outputs[expected_key].arrays["last_input"][1:2]
        np.testing.assert_allclose(outputs[key].arrays["last_input"], expected, atol=1e-3)


def test_worker_rejects_weights_changed_after_preparation(model, tmp_path):
    driver = create_backend(model, ModelConfig(ray="auto"))
    save_tiny_model(model, make_tiny_model(seed=1))
    with expect_error(model, driver.model_spec.revision):
        initialize_in_process(Worker(), driver.model_spec)
    assert not [*(tmp_path / "assets").rglob("*.safetensors")]
    shutil.rmtree(model)
    with expect_error(model) as caught:
        initialize_in_process(Worker(), driver.model_spec)
    assert isinstance(caught.value.__cause__, OSError)


def test_worker_raises_resource_error_when_cache_is_not_writable(model, tmp_path):
    (tmp_path / "assets").touch()
    with expect_error(tmp_path / "assets", "HF_HOME", error_class=ResourceError):
        initialize_in_process(
            RelocatedWorker(tmp_path / "missing"),
            create_backend(model, ModelConfig(ray="auto")).model_spec,
        )


def test_worker_rejects_different_version_or_tokenization(model):
    driver, outdated_worker = create_backend(model, ModelConfig(ray="auto")), Worker()
    outdated_worker.get_version = lambda: "0.0.1"
    with expect_error("0.0.1", Worker().get_version()):
        initialize_in_process(outdated_worker, driver.model_spec)
    mismatched_worker = initialize_in_process(
        Worker(), replace(driver.model_spec, format="completion")
    )
    with expect_error("transformers", "tokenizers"):
        mismatched_worker.start_requests(REQUESTS, get_cache_keys(driver))


def test_worker_splits_outputs_into_bounded_replies(model, monkeypatch):
    # A reply contains whole forward passes, so the requests must need several.
    monkeypatch.setattr(
        SchedulerConfig, "from_runner", lambda _: SchedulerConfig(512, 64, 4096, 128)
    )
    monkeypatch.setattr(worker, "_MAX_REPLY_BYTES", 1)
    requests = [Request(f"{number} " * 100, Answers(), states=True) for number in range(10)]
    driver = create_backend(model, ModelConfig(ray="auto", device="cpu"))
    cache_keys = [prepared.cache_key for prepared in driver.prepare_requests(requests)]
    instance = initialize_in_process(Worker(), driver.model_spec)
    replies = [instance.start_requests(requests, cache_keys)]
    while sum(map(len, replies)) < len(cache_keys):
        replies.append(instance.compute_next_reply())
    assert len(replies) > 2
    assert sorted(key for reply in replies for key, _ in reply) == sorted(cache_keys)


@pytest.mark.parametrize(
    ("options", "parameter", "values"),
    [
        ({"workers": 2}, "workers", ["ray"]),
        ({"ray": "local", "workers": 0}, "workers", [0, 1]),
        ({"ray": "local", "server": "http://localhost:1"}, "ray", ["server"]),
        ({"ray": "local", "device": "cuda:1"}, "device", ["cuda:1"]),
        ({"ray": "locl"}, "ray", ["HOST:PORT"]),
        ({"ray": "localhost:99999"}, "ray", ["HOST:PORT"]),
        ({"ray": "http://me:secret@localhost:8265"}, "ray", ["HOST:PORT"]),
    ],
)
def test_backend_rejects_invalid_options(model, options, parameter, values):
    with expect_error(*values, parameter=parameter) as caught:
        create_backend(model, ModelConfig(**options))
    assert "secret" not in str(caught.value)


def test_backend_rejects_loaded_model_and_missing_package(model, monkeypatch):
    with expect_error("save_pretrained", parameter="ray"):
        create_backend((make_tiny_model(), make_tiny_tokenizer()), ModelConfig(ray="local"))
    monkeypatch.setattr(backend, "find_spec", lambda _: None)
    with expect_error("pip install '.[ray]'", parameter="ray"):
        create_backend(model, ModelConfig(ray="local"))


def test_command_fails_when_address_is_unreachable(model, tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with expect_error(address, parameter="ray", error_class=ResourceError):
            check_reachable(address)
        result = run_cli(
            "sweep", model, "facts", "--limit", 24, "--ray", address, "--out", tmp_path / "r"
        )
    assert (result.status, result.out) == (2, "")
    assert result.err.startswith("yeasayer: ")
    assert f"--ray {address!r}" in result.err
    assert os.strerror(errno.ECONNREFUSED) in result.err
