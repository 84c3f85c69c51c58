"""The calls that wrote `fixtures/format-1-runs`, through the public API only.

Paths are relative to a copy of that directory. Changing a call invalidates its fixture.
"""

import math
import socket
import zlib
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlsplit

import pytest
from support.mock_server import MockServer

import yeasayer

# Cache keys include the URL, so it must not depend on the mock's port. `.test` never resolves.
SERVER_URL = "http://judge.test/v1"
SERVER_KINDS = {"server-llama": "llama-server", "server-ollama": "ollama", "server-vllm": "vllm"}
TASK = {"prompt": "Yes or No? {statement}", "answers": "Yes,No"}
LOCAL = {"device": "cpu", "dtype": "float32"}
MARGINS_ONLY = {"states": False, "max_new_tokens": 0, "repairs": "margins"}


def run_local_audit(table="chat.csv", **options):
    return yeasayer.audit("model", table, **TASK | LOCAL | options)


def collect_local(**options):
    return yeasayer.collect("model", "chat.csv", **TASK | LOCAL | {"limit": 12} | options)


def run_server_audit(**options):
    return yeasayer.audit("judge", "server.csv", server=SERVER_URL, **TASK | options)


def collect_from_server(**options):
    return yeasayer.collect("judge", "server.csv", server=SERVER_URL, limit=4, **TASK | options)


# Each call takes `out` and `progress`, and caches its outputs under `out`.
CACHED_CALLS = {
    "local": partial(run_local_audit, max_new_tokens=2, encoder="encoder", repairs="all"),
    "local-bfloat16": partial(run_local_audit, dtype="bfloat16", states=False, max_new_tokens=0),
    "local-completion": partial(
        run_local_audit, "completion.csv", format="completion", **MARGINS_ONLY
    ),
    "local-layers": partial(collect_local, layers="1", max_new_tokens=0, controls=False),
    "local-reasoning": partial(collect_local, reason_tokens=3, **MARGINS_ONLY),
    "server": run_server_audit,
    "server-completion": partial(run_server_audit, format="completion", repairs="margins"),
    "server-examples": partial(run_server_audit, shots=2, system="Be brief.", repairs="margins"),
    "server-reasoning": partial(collect_from_server, reason_tokens=8),
    **dict.fromkeys(SERVER_KINDS, collect_from_server),
    "calibrate": partial(yeasayer.calibrate, "model", "chat.csv", base_rate=0.5, **TASK, **LOCAL),
    "sweep": partial(yeasayer.sweep, "model", "chat.csv", grid="grid.toml", **LOCAL),
    "qa": partial(
        yeasayer.qa,
        "model",
        "questions.csv",
        samples=2,
        max_new_tokens=4,
        encoder="encoder",
        entailment="entailment",
        **LOCAL,
    ),
    "steer": partial(
        yeasayer.steer,
        "model",
        "chat.csv",
        directions="mean_difference",
        strengths=[2],
        random=1,
        layer=1,
        **TASK,
        **LOCAL,
    ),
}


def compute_top_logprobs(prompt):
    """Favor Yes if the last statement of `prompt` contains "safe", with deterministic noise."""
    statement = prompt.rpartition("Yes or No?")[2]
    margin = 3 * ("safe" in statement) + 3 * zlib.crc32(prompt.encode()) / 2**32 - 1
    log_no = -math.log1p(math.exp(margin))
    return sorted([("Yes", log_no + margin), ("No", log_no)], key=lambda pair: -pair[1])


@contextmanager
def serve_at_fixed_url(run_name):
    """Start the mock server of `run_name` on a free port, and resolve every host to it."""
    kind = SERVER_KINDS.get(run_name, "compatible")
    with MockServer(kind, compute_top_logprobs) as server, pytest.MonkeyPatch.context() as patch:
        address = urlsplit(server.url)
        records = socket.getaddrinfo(address.hostname, address.port, type=socket.SOCK_STREAM)
        patch.setattr(socket, "getaddrinfo", lambda *_, **__: records)
        patch.setenv("no_proxy", "*")
        yield server


def load_judge(rule_path, repair):
    """Load `repair` from `rule_path`, which is "runs/NAME/FILE", with no output cache."""
    run_name = rule_path.split("/")[1]
    if run_name == "analyze":
        options = {}
    elif run_name.startswith("server"):
        options = {"server": SERVER_URL}
    else:
        options = {"model": "model", "device": "cpu"}
    return yeasayer.Judge(rule_path, repair=repair, store=False, **options)
