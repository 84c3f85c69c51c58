"""The overrides of Ray's internals, with `ray.init` replaced so that no cluster starts."""

import os

import pytest
import ray
from ray._private import ray_constants
from ray._private.node import Node
from support.errors import expect_error

from yeasayer.backends.ray_cluster.session import open_session
from yeasayer.core.errors import ResourceError


def get_overridden_state():
    return dict(os.environ), ray_constants.ENABLE_RAY_CLUSTER, Node.start_api_server


def test_open_session_restores_overrides_when_init_fails(monkeypatch):
    monkeypatch.setenv("RAY_worker_niceness", "7")
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    original_state, states = get_overridden_state(), []

    def fail_init(*_, **__):
        states.append(get_overridden_state())
        os.environ["SET_BY_RAY"] = "1"
        raise RuntimeError("try --num-cpus")

    monkeypatch.setattr(ray, "init", fail_init)
    with expect_error("try --num-cpus", error_class=ResourceError), open_session("local"):
        pass
    [(environment, is_cluster_enabled, start_api_server)] = states
    assert (environment["RAY_worker_niceness"], is_cluster_enabled) == ("0", False)
    assert start_api_server is not Node.start_api_server
    assert get_overridden_state() == original_state


def test_open_session_does_not_start_ray_when_overridden_method_is_missing(monkeypatch):
    monkeypatch.delattr(Node, "start_api_server")
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("a cluster was started"))
    with pytest.raises(AttributeError, match="start_api_server"), open_session("local"):
        pass
