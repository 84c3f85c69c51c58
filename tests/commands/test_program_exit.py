"""The process skips module teardown, but keeps its exit code, its output and its exit handlers."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys, tempfile, threading, time, types
from yeasayer.__main__ import run_program

def main():
    main.directory = tempfile.TemporaryDirectory(dir=sys.argv[1])
    threading.Thread(target=lambda: (time.sleep(0.05), print("joined", end=""))).start()
    {statement}

sys.modules["yeasayer.cli"] = types.SimpleNamespace(main=main)
run_program()
"""


@pytest.mark.parametrize(
    ("statement", "exit_code", "message"),
    [("sys.exit(0)", 0, ""), ("sys.exit(2)", 2, ""), ("1 / 0", 1, "ZeroDivisionError")],
)
def test_exit_joins_threads_flushes_output_and_runs_handlers(
    statement, exit_code, message, tmp_path
):
    command = [sys.executable, "-c", PROGRAM.format(statement=statement), tmp_path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (exit_code, "joined")
    assert message in process.stderr
    assert not any(tmp_path.iterdir())
