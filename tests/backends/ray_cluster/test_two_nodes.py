"""`audit` and `judge` on two Ray nodes that share no files, compared with a single process."""

import json
import multiprocessing
from pathlib import Path

import polars as pl
import pytest
import support
from support.clusters import (
    TEST_TOKEN,
    assert_outputs_match,
    assert_verdicts_match,
    make_rows,
)
from support.command import CommandResult
from support.namespaces import create_linked_machines, find_namespace_failure
from support.tiny_models import make_answering_model, save_tiny_model

import yeasayer
from yeasayer.storage.run_directory import RunDirectory

pytestmark = pytest.mark.slow

ANSWERS = ("A", "B", "C")
TIMEOUT_SECONDS = 300
SUPPORT_DIRECTORY = Path(support.__path__[0])
ENVIRONMENT = TEST_TOKEN | {
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture(name="machines")
def start_cluster(tmp_path):
    if failure := find_namespace_failure():
        pytest.skip(f"cannot create namespaces: {failure}")
    with create_linked_machines() as (head, remote):
        remote.run_command("mount", "-t", "tmpfs", "tmpfs", tmp_path)
        for machine, flag in ((head, "--head"), (remote, f"--address={head.address}:6379")):
            options = [flag, "--num-cpus=1", "--num-gpus=0", f"--object-store-memory={100 << 20}"]
            process = machine.start_python(
                SUPPORT_DIRECTORY / "ray_node.py",
                machine.address,
                *options,
                environment=ENVIRONMENT,
            )
            assert process.wait(TIMEOUT_SECONDS) == 0
        yield head, remote


@pytest.fixture(name="run_command")
def start_driver(machines):
    """Yield a function that runs a command on the head node, and returns the hosts that replied."""
    head, _ = machines
    connection, driver_connection = multiprocessing.Pipe()
    with driver_connection:
        descriptor = driver_connection.fileno()
        script = SUPPORT_DIRECTORY / "ray_driver.py"
        head.start_python(script, descriptor, pass_fds=[descriptor], environment=ENVIRONMENT)

    def run_command(*arguments, on_reply=lambda _: None):
        connection.send([*arguments, "--json"])
        hosts = []
        while connection.poll(TIMEOUT_SECONDS):
            if isinstance(message := connection.recv(), tuple):
                result = CommandResult(*message)
                assert result.status == 0, result.err
                return result, hosts
            hosts.append(message)
            on_reply(hosts)
            connection.send(None)
        pytest.fail(f"no message from the driver within {TIMEOUT_SECONDS} seconds")

    with connection:
        yield run_command


def test_commands_match_single_process_when_nodes_share_no_files_and_one_is_lost(
    machines, run_command, tmp_path
):
    head, remote = machines
    model = save_tiny_model(tmp_path / "model", make_answering_model(words=ANSWERS))
    labelled_path, new_path, run_path = (tmp_path / name for name in ("a.csv", "b.csv", "run"))
    make_rows(90, ANSWERS, seed=0).write_csv(labelled_path)
    make_rows(100, ANSWERS, seed=1).drop("label").write_csv(new_path)

    result, hosts = run_command(
        *("audit", model, labelled_path, "--answers", ",".join(ANSWERS), "--pooling", "mean"),
        *("--max-new-tokens", 1, "--no-controls", "--out", run_path),
        *("--ray", f"{head.address}:6379"),
    )
    assert json.loads(result.out)["trials"] == 90
    assert {*hosts} == {head.address, remote.address}
    expected = yeasayer.collect(
        model, labelled_path, answers=ANSWERS, pooling="mean", max_new_tokens=1, controls=False
    ).outputs
    assert "mean" in expected.arrays
    assert_outputs_match(RunDirectory(run_path).load_collection().outputs, expected)
    assert remote.run_command("ls", "-A", tmp_path) == ""
    # Only the node without the model directory received a copy.
    assert [len([*machine.home.rglob("model.safetensors")]) for machine in machines] == [0, 1]
    assert [machine.count_unroutable_packets() for machine in machines] == [0, 0]

    def kill_remote_node(hosts):
        if hosts[-1] == remote.address and hosts.count(remote.address) == 1:
            # With the link down first, the head gets no TCP reset, as after a power failure.
            remote.run_command("ip", "link", "set", "eth0", "down")
            remote.kill()

    verdicts_path = tmp_path / "verdicts.parquet"
    result, hosts = run_command(
        *("judge", run_path, new_path, "--repair", "probe", "--out", verdicts_path),
        *("--ray", "auto"),
        on_reply=kill_remote_node,
    )
    assert json.loads(result.out)["rows"] == 100
    assert hosts.count(remote.address) == 1
    assert result.err.count(f"The Ray worker for {remote.address} died") == 1
    expected = yeasayer.Judge(run_path, repair="probe", store=False).judge_table(
        pl.read_csv(new_path)
    )
    assert_verdicts_match(pl.read_parquet(verdicts_path), expected)
    assert head.count_unroutable_packets() == 0
