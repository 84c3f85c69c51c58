"""Kills, full disks, corrupt files and concurrent runs, in real processes.

`AuditRunner.resume_audit` requires the margins of a fault-free run, within 1e-3.
"""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
from collections import Counter
from itertools import product

import polars as pl
import pytest
from support.audit_runner import PROMPTS, SAVED_FILENAMES, AuditRunner, find_partial_files
from support.damage import DAMAGES
from support.fork_server import PHASES, ForkServer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")

WRITE_ERRORS = (os.strerror(errno.EFBIG), os.strerror(errno.ENOSPC))


@pytest.fixture(name="runner", scope="module")
def start_runner(tmp_path_factory):
    with ForkServer(uses_model=True) as fork_server:
        yield AuditRunner(fork_server, tmp_path_factory.mktemp("audits"))


@pytest.mark.parametrize("round_count", [1, pytest.param(10, marks=pytest.mark.slow)])
def test_audit_keeps_stored_outputs_when_killed_at_random_points(runner, tmp_path, round_count):
    """Each round kills one audit five times, in a directory with another audit's results."""
    rng, reference = random.Random(round_count), runner.reference_results["Bravo"]
    kill_counts, margin_errors, partial_file_kills = Counter(), [], 0
    for index in range(round_count):
        run_directory, stored_keys = runner.copy_reference("Alpha", tmp_path / str(index)), set()
        early_phases = rng.sample([*PHASES[:2], rng.choice(PHASES[:2])], 3)
        for phase in (*early_phases, "analysis", "saving"):
            # All three early kills must occur before inference completes.
            span_index = rng.randrange(max(1, len(reference.call_counts[phase]) // 4))
            kill_point = (
                phase,
                span_index,
                rng.randrange(reference.call_counts[phase][span_index]),
            )
            result = runner.run("Bravo", run_directory, kill=kill_point, charts=round_count > 1)
            assert (result.status, result.killed_phase) == (-signal.SIGKILL, phase), result.stderr
            assert not stored_keys & {*result.computed_keys}
            stored_keys |= {*result.stored_keys}
            assert runner.identify_run(run_directory) == "Alpha" or phase == "saving"
            assert len(find_partial_files(run_directory)) <= len(SAVED_FILENAMES) + 1
            kill_counts[phase] += 1
            partial_file_kills += bool(find_partial_files(run_directory))
        margin_errors.append(
            runner.resume_audit(
                "Bravo", run_directory, reference.computed_keys, charts=round_count > 1
            )[1]
        )
    runner.resume_audit("Alpha", run_directory, runner.reference_results["Alpha"].computed_keys)
    print(
        f"{dict(kill_counts)}; {partial_file_kills} with partial files; "
        f"largest margin error {max(margin_errors):.1e}"
    )


def assert_clean_write_failure(runner, result, run_directory):
    assert result.status == 2, result.stderr
    # Either a write failed, or the check of free space, whose advice names --no-states.
    assert any(value in result.stderr for value in (*WRITE_ERRORS, "--no-states")), result.stderr
    assert "Traceback" not in result.stderr
    assert not find_partial_files(run_directory)
    assert runner.identify_run(run_directory) == "Alpha"
    assert (run_directory / "result.json").exists()


def test_audit_keeps_stored_outputs_when_file_size_is_limited(runner, tmp_path):
    run_directory, stored_keys = runner.copy_reference("Alpha", tmp_path), set()
    shard_sizes = sorted(path.stat().st_size for path in (runner.root / "Bravo").glob("readings/*"))
    report_bytes = (run_directory / "report.html").stat().st_size
    for max_bytes in (0, shard_sizes[-1] - 1, report_bytes // 2):
        result = runner.run("Bravo", run_directory, max_file_bytes=max_bytes)
        assert_clean_write_failure(runner, result, run_directory)
        assert not stored_keys & {*result.computed_keys}
        stored_keys |= {*result.stored_keys}
    runner.resume_audit("Bravo", run_directory, runner.reference_results["Bravo"].computed_keys)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "parquet"])
def test_trials_keeps_existing_file_when_write_fails(runner, tmp_path, suffix):
    (output_path := tmp_path / f"trials.{suffix}").write_text("earlier")
    result = runner.fork_server.run(
        "trials", runner.root / "claims.csv", "--out", output_path, max_file_bytes=500
    )
    assert (result.status, os.strerror(errno.EFBIG) in result.stderr) == (2, True), result.stderr
    assert output_path.name in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.fixture(name="small_disk")
def mount_small_disk(tmp_path):
    mount_command = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", tmp_path]
    if subprocess.run(mount_command, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs privileges")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("free_fraction", [0, 0.02, 0.25, 0.5, 0.75, 0.95])
def test_audit_keeps_stored_outputs_when_disk_is_full(runner, small_disk, free_fraction):
    """The free space is `free_fraction` of the bytes that the run writes."""
    page_count = sum(
        -(-path.stat().st_size // 4096) for path in (runner.root / "Bravo").rglob("*.*")
    )
    free_kib = 4 * int(free_fraction * page_count)
    run_directory, padding_file = (
        runner.copy_reference("Alpha", small_disk / "run"),
        small_disk / "filler",
    )
    padding_file.write_bytes(bytes(shutil.disk_usage(small_disk).free - 1024 * free_kib))
    result = runner.run("Bravo", run_directory)
    assert_clean_write_failure(runner, result, run_directory)
    padding_file.unlink()
    _, margin_error = runner.resume_audit("Bravo", run_directory, result.stored_keys)
    print(
        f"{free_kib} KiB: {len(result.stored_keys)} stored; gap {margin_error:.1e}; {result.stderr}"
    )


def test_audit_recomputes_only_outputs_of_corrupt_shards(runner, tmp_path):
    run_directory, lost_keys = runner.copy_reference("Alpha", tmp_path), set()
    array_paths = {
        table_path: table_path.with_name(f"{name}.safetensors")
        for table_path in sorted(run_directory.glob("readings/*.parquet"))
        if (name := pl.read_parquet_metadata(table_path)["arrays"])
    }
    cases = [*product(DAMAGES.values(), (True, False))]
    for (damage, damages_table), table_path in zip(
        cases, [*array_paths][: len(cases)], strict=True
    ):
        lost_keys |= {key[:12] for key in pl.read_parquet(table_path)["key"]}
        damage(table_path if damages_table else array_paths[table_path])
    analysis = runner.fork_server.run("analyze", run_directory)
    assert (analysis.status, str(run_directory) in analysis.stderr) == (2, True), analysis.stderr

    for name in ("yeasayer.json", *SAVED_FILENAMES):
        DAMAGES["truncated"](run_directory / name)
    result, _ = runner.resume_audit(
        "Alpha", run_directory, {*runner.reference_results["Alpha"].computed_keys} - lost_keys
    )
    assert {*result.computed_keys} == lost_keys


@pytest.mark.parametrize(
    ("second_name", "repeat_count"),
    [("Bravo", 1), *(pytest.param(name, 3, marks=pytest.mark.slow) for name in PROMPTS)],
)
def test_concurrent_audits_leave_run_directory_consistent(
    runner, tmp_path, second_name, repeat_count
):
    for run_directory in (tmp_path / str(index) for index in range(repeat_count)):
        commands = [runner.build_command(name, run_directory) for name in ("Alpha", second_name)]
        results = runner.fork_server.run_concurrently(*commands, charts=False)
        assert [result.status for result in results] == [0, 0], [
            result.stderr for result in results
        ]
        assert runner.identify_run(run_directory) in ("Alpha", second_name)
        for name in {"Alpha", second_name}:
            runner.resume_audit(name, run_directory, runner.reference_results[name].computed_keys)
