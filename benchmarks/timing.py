"""Time functions and commands."""

import os
import statistics
import subprocess
import sys
import tempfile
import time


def time_call(function, *arguments):
    """Return the elapsed seconds and the result of `function(*arguments)`."""
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def measure_median_times(functions, repeat_count):
    """Return the median seconds and the last result of each function.

    The calls are interleaved, so that drift in the machine's speed affects all functions equally.
    """
    timings = [[time_call(function) for function in functions] for _ in range(repeat_count)]
    return [
        (statistics.median(seconds for seconds, _ in runs), runs[-1][1])
        for runs in zip(*timings, strict=True)
    ]


def measure_command(*arguments, program=("-m", "yeasayer"), python_path=None):
    """Return the seconds and peak RSS in MB. The peak includes the caller's, so keep that small."""
    start = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        command = [sys.executable, *program, *map(str, arguments)]
        environment = os.environ | ({"PYTHONPATH": str(python_path)} if python_path else {})
        child = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            output.seek(0)
            raise SystemExit(output.read().decode())
    rss_unit_bytes = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * rss_unit_bytes / 1e6
