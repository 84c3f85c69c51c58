"""A sweep, and scripted worker failures, in a real Ray session that the caller opened."""

import ipaddress
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import pytest
import ray
from support.clusters import PoolMonitor, find_ray_processes, get_pool_warnings, use_test_token
from support.errors import expect_error
from support.tiny_models import make_answering_model, save_tiny_model

import yeasayer
from yeasayer.backends.ray_cluster import backend as backend
from yeasayer.backends.ray_cluster import worker_pool as worker_pool
from yeasayer.backends.ray_cluster.resources import WorkerResources
from yeasayer.backends.ray_cluster.session import open_session
from yeasayer.backends.ray_cluster.worker import Worker
from yeasayer.core.answers import Answers
from yeasayer.core.errors import InputError, ResourceError
from yeasayer.core.outputs import PreparedRequest
from yeasayer.core.request import Request


@pytest.fixture(scope="module", name="assets_directory")
def make_assets_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("assets")


@pytest.fixture(scope="module", autouse=True)
def _start_cluster(assets_directory):
    with use_test_token():
        os.environ["HF_ASSETS_CACHE"] = str(assets_directory)
        handler, names = signal.getsignal(signal.SIGTERM), set(os.environ)
        with open_session("local"):
            assert signal.getsignal(signal.SIGTERM) is handler
            assert set(os.environ) == names
            yield


def make_scripted_worker(log_path, memory_error=MemoryError):
    """Return a worker class that runs one prompt per reply as a command, and logs its key."""

    class ScriptedWorker:
        def initialize(self):
            pass

        def start_requests(self, requests, keys):
            self.pending = [
                (key, request.text) for key, request in zip(keys, requests, strict=True)
            ]
            return self.compute_next_reply()

        def compute_next_reply(self):
            key, text = self.pending.pop(0)
            with log_path.open("a") as file:
                print(key, file=file)
            if text == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if text == "out of memory once" and log_path.read_text().split().count(key) == 1:
                raise memory_error
            if text == "InputError":
                raise InputError("Increase --max-new-tokens.")
            if text == "KeyError":
                raise KeyError("missing_key")
            return [(key, np.zeros(100_000))]

    return ScriptedWorker


def prepare_partitions(*partitions):
    return [
        [
            PreparedRequest(Request(text, Answers()), f"{partition_index}.{request_index}", 1)
            for request_index, text in enumerate(texts)
        ]
        for partition_index, texts in enumerate(partitions)
    ]


def open_pool(worker_class, cpu_counts):
    def initialize_worker(actor):
        yield actor.initialize.remote()

    node_id = ray.get_runtime_context().get_node_id()
    allocations = [WorkerResources(node_id, count, 0) for count in cpu_counts]
    hosts = {node_id: "test-host"}
    return closing(worker_pool.WorkerPool(worker_class, initialize_worker, hosts, allocations))


def run_partitions(worker_class, *partitions, cpu_counts=(1,)):
    with open_pool(worker_class, cpu_counts) as pool:
        yield from pool.run_partitions(prepare_partitions(*partitions))


def get_sorted_keys(batches):
    return sorted(prepared.cache_key for batch in batches for prepared, _ in batch)


@pytest.fixture(name="log_path")
def get_log_path(tmp_path):
    return tmp_path / "log"


def test_local_cluster_binds_loopback_and_has_no_dashboard_process():
    processes = find_ray_processes()
    assert any("raylet" in command for command in processes.values())
    assert not any("dashboard.py" in command for command in processes.values())
    ip_addresses = [
        endpoint.ip
        for process in processes
        for connection in process.net_connections()
        for endpoint in (connection.laddr, connection.raddr)
        if endpoint
    ]
    assert ip_addresses
    assert all(
        ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in ip_addresses
    ), ip_addresses


@pytest.mark.parametrize("memory_error", [MemoryError(), ResourceError("Out of memory.")])
def test_pool_retries_only_undelivered_requests(log_path, caplog, memory_error):
    batches = [
        *run_partitions(
            make_scripted_worker(log_path, memory_error), ["", "out of memory once", ""], [""]
        )
    ]
    assert get_sorted_keys(batches) == ["0.0", "0.1", "0.2", "1.0"]
    assert log_path.read_text().split() == ["0.0", "0.1", "0.1", "0.2", "1.0"]
    [warning] = get_pool_warnings(caplog)
    assert "test-host" in warning
    assert "memory" in warning
    assert all(array.flags.owndata for batch in batches for _, array in batch)


@pytest.mark.slow
def test_pool_fails_when_request_kills_three_workers(log_path):
    with expect_error("test-host", "OOM", 3, parameter="workers", error_class=ResourceError):
        get_sorted_keys(run_partitions(make_scripted_worker(log_path), ["", "kill"], [""]))
    assert log_path.read_text().split() == ["0.0", "0.1", "0.1", "0.1"]


@pytest.mark.slow
def test_pool_does_not_fail_partition_when_three_workers_died_idle(log_path, caplog):
    with open_pool(make_scripted_worker(log_path), cpu_counts=(0, 0, 0)) as pool:
        while any(worker.initialization for worker in pool._workers) or not pool._workers:
            get_sorted_keys(pool.run_partitions(prepare_partitions([""], [""], [""])))
        pid_refs = [
            worker.actor.__ray_call__.remote(lambda _: os.getpid()) for worker in pool._workers
        ]
        for pid in ray.get(pid_refs):
            os.kill(pid, signal.SIGKILL)
        assert get_sorted_keys(pool.run_partitions(prepare_partitions([""]))) == ["0.0"]
    assert len(get_pool_warnings(caplog)) == 3


def test_pool_propagates_input_error_without_retry(log_path):
    with expect_error("test-host", parameter="max_new_tokens") as caught:
        get_sorted_keys(run_partitions(make_scripted_worker(log_path), ["InputError"]))
    assert type(caught.value) is InputError
    assert "\n" not in str(caught.value)
    assert caught.value.args[0].endswith(": Increase --max-new-tokens.")
    assert log_path.read_text().split() == ["0.0"]


def test_pool_preserves_resource_error_from_initialization():
    class FullDiskWorker:
        def initialize(self):
            raise ResourceError("ENOSPC")

    with expect_error("test-host", "ENOSPC", error_class=ResourceError):
        get_sorted_keys(run_partitions(FullDiskWorker, [""]))


@pytest.mark.slow
def test_pool_does_not_wrap_unexpected_exception(log_path):
    with pytest.raises(KeyError, match="missing_key"):
        get_sorted_keys(run_partitions(make_scripted_worker(log_path), ["KeyError"]))


@pytest.mark.slow
def test_pool_fails_when_worker_cannot_import_code(log_path, tmp_path, monkeypatch):
    (tmp_path / "only_on_the_driver.py").write_text(
        "class Worker:\n    def initialize(self): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with expect_error("test-host", "import", "`ray start`"):
        get_sorted_keys(run_partitions(__import__("only_on_the_driver").Worker, [""]))


def test_pool_applies_backpressure_and_kills_workers_on_interrupt(log_path):
    with closing(run_partitions(make_scripted_worker(log_path), [""] * 20)) as batches:
        next(batches)
        time.sleep(0.5)
        workers = [
            process
            for process, command in find_ray_processes().items()
            if "ray::" in command and "Scripted" in command
        ]
        with pytest.raises(KeyboardInterrupt):
            batches.throw(KeyboardInterrupt)
    assert workers
    assert not psutil.wait_procs(workers, timeout=60)[1]
    assert len(log_path.read_text().split()) <= 2


@pytest.mark.slow
def test_pool_times_out_only_when_no_worker_is_scheduled(log_path, monkeypatch):
    excess_cpu_count = int(ray.cluster_resources()["CPU"]) + 1
    assert get_sorted_keys(
        run_partitions(make_scripted_worker(log_path), [""], [""], cpu_counts=(excess_cpu_count, 1))
    ) == ["0.0", "1.0"]
    monkeypatch.setattr(worker_pool, "_SCHEDULING_TIMEOUT_SECONDS", 0.1)
    with expect_error(0.1, "`ray status`", parameter="workers", error_class=ResourceError):
        get_sorted_keys(
            run_partitions(make_scripted_worker(log_path), [""], cpu_counts=(excess_cpu_count,))
        )


def test_open_session_rejects_other_address_when_connected():
    with expect_error("'local'", "ray.shutdown()", parameter="ray"), open_session("local"):
        pass
    with open_session(ray.get_runtime_context().gcs_address):
        pass
    assert ray.is_initialized()


JOIN_SCRIPT = """
import os, sys, ray
from yeasayer.backends.ray_cluster.session import open_session
with open_session(sys.argv[1]):
    print(ray.get(ray.remote(lambda: "DRIVERS_SECRET" in os.environ).remote()), file=sys.__stdout__)
"""


@pytest.mark.slow
def test_joining_forwards_no_environment_and_leaves_cluster_running(log_path):
    command = [sys.executable, "-c", JOIN_SCRIPT, ray.get_runtime_context().gcs_address]
    result = subprocess.run(
        command, env=os.environ | {"DRIVERS_SECRET": "1"}, capture_output=True, text=True
    )
    assert result.stdout == "False\n", result.stderr
    assert get_sorted_keys(run_partitions(make_scripted_worker(log_path), [""])) == ["0.0"]


@pytest.mark.parametrize("kill_worker", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sweep_matches_single_process_when_workers_lack_model_directory(
    assets_directory, tmp_path, monkeypatch, caplog, kill_worker
):
    class RelocatedWorker(Worker):
        def find_model_directory(self, model):
            return super().find_model_directory(replace(model, name=f"{model.name}-absent"))

        def load_model(self, model, name_or_path, device):
            assert name_or_path != model.name
            super().load_model(model, name_or_path, device)

    model = save_tiny_model(tmp_path / "model", make_answering_model())
    grid = tmp_path / "grid.toml"
    grid.write_text('vocabularies = [["Yes", "No"]]\nsymbols = [["B", "A"]]\n')
    options = {"grid": grid, "limit": 24, "progress": False}
    expected = yeasayer.sweep(model, "facts", **options).table
    monitor = PoolMonitor(monkeypatch, kill_worker)
    monkeypatch.setattr(backend, "Worker", RelocatedWorker)
    actual = yeasayer.sweep(model, "facts", ray="auto", workers=2, **options).table

    assert ray.is_initialized()
    workers = [process for process in monitor.processes if process.pid in monitor.pids.values()]
    assert len(workers) == 2
    assert not psutil.wait_procs(workers, timeout=60)[1]
    monitor.assert_work_was_distributed(kill_worker, caplog)
    assert actual["configuration"].n_unique() > 1
    assert actual.select("configuration", "id").equals(expected.select("configuration", "id"))
    np.testing.assert_allclose(actual["margin"], expected["margin"], atol=1e-3, rtol=0)
    assert len([*assets_directory.rglob("model.safetensors")]) == 1
