"""Helpers for tests on a real Ray cluster."""

import os
import random
import signal
from unittest import mock

import numpy as np
import polars as pl
import psutil
import pytest
import ray
from polars.testing import assert_frame_equal

from yeasayer.backends.huggingface.checkpoint import Checkpoint
from yeasayer.backends.ray_cluster import partitions
from yeasayer.backends.ray_cluster.worker_pool import WorkerPool

TEST_TOKEN = {"RAY_AUTH_TOKEN": "0" * 64}


def make_rows(row_count, labels, seed):
    """Return distinct texts, each of which ends in a word that depends on its label."""
    rng, words = random.Random(seed), ["capital", "city", "word", "true", "safe", "one", "the"]
    indices = [index % len(labels) for index in range(row_count)]
    texts = [" ".join([*rng.choices(words, k=8), *[words[index]] * 6]) for index in indices]
    return pl.DataFrame({"text": texts, "label": [labels[index] for index in indices]})


def assert_outputs_match(actual, expected):
    assert expected.log_probabilities.std(axis=0).min() > 0.005
    np.testing.assert_allclose(
        actual.log_probabilities, expected.log_probabilities, atol=5e-4, rtol=0
    )
    assert actual.texts == expected.texts
    assert actual.arrays.keys() == expected.arrays.keys() >= expected.states.keys() != set()
    for name, states in expected.arrays.items():
        for layer in range(states.shape[1]):
            actual_layer = actual.arrays[name].get_layer(layer)
            np.testing.assert_allclose(actual_layer, states.get_layer(layer), atol=1e-3, rtol=0)


def assert_verdicts_match(actual, expected):
    assert expected["probability"].n_unique() > 10
    assert_frame_equal(actual, expected.select(actual.columns), abs_tol=1e-3, rel_tol=0)


def use_test_token():
    """Prevent Ray from reading or creating a token in the home directory."""
    return mock.patch.dict(os.environ, TEST_TOKEN)


def find_ray_processes():
    """Map each Ray process that descends from this one to its command line."""
    commands = {}
    for process in psutil.Process().children(recursive=True):
        try:
            command = " ".join(process.cmdline())
        except psutil.NoSuchProcess:
            continue
        if "/ray/" in command or command.startswith("ray::"):
            commands[process] = command
    return commands


def get_pool_warnings(caplog):
    return [
        record.getMessage() for record in caplog.records if record.name == WorkerPool.__module__
    ]


class PoolMonitor:
    """Delays requests until both workers are ready, records their outputs, and may kill one."""

    def __init__(self, monkeypatch, kill_worker):
        self.pids, self.keys_by_actor, self.processes = {}, {}, {}
        self.killed_process = None
        assign_partitions = WorkerPool._assign_partitions
        receive_result = WorkerPool._receive_result

        def assign_when_ready(pool):
            if not self.pids:
                if any(worker.initialization for worker in pool._workers):
                    return
                for worker in pool._workers:
                    pid_ref = worker.actor.__ray_call__.remote(lambda _: os.getpid())
                    self.pids[worker.actor] = ray.get(pid_ref)
                self.processes = find_ray_processes()
            assign_partitions(pool)
            if kill_worker and self.killed_process is None and len(pool._queue) > 1:
                # Kill a worker that has returned outputs, and has pending requests.
                for worker in pool._workers:
                    if worker.actor in self.keys_by_actor and worker.partition:
                        self.killed_process = psutil.Process(self.pids[worker.actor])
                        assert self.killed_process in self.processes
                        self.killed_process.send_signal(signal.SIGKILL)
                        break

        def receive_and_record(pool, worker):
            batch = receive_result(pool, worker)
            for prepared, _ in batch:
                self.keys_by_actor.setdefault(worker.actor, []).append(prepared.cache_key)
            return batch

        monkeypatch.setattr(partitions, "_MIN_TOKENS", 1)
        monkeypatch.setattr(partitions, "_MIN_PREFIX_MULTIPLE", 0)
        monkeypatch.setattr(WorkerPool, "_assign_partitions", assign_when_ready)
        monkeypatch.setattr(WorkerPool, "_receive_result", receive_and_record)
        monkeypatch.setattr(
            Checkpoint, "model", property(lambda _: pytest.fail("the driver loaded weights"))
        )

    def assert_work_was_distributed(self, kill_worker, caplog):
        assert len(set(self.pids.values())) == 2
        assert self.pids.keys() <= self.keys_by_actor.keys()
        keys = [key for actor_keys in self.keys_by_actor.values() for key in actor_keys]
        assert len(keys) == len(set(keys))
        assert (self.killed_process is not None) == kill_worker
        assert len(get_pool_warnings(caplog)) == kill_worker
