"""Run the command line in real processes, with kills and resource limits, importing it only once.

The processes are forked from a server that imports their modules but computes nothing, because a
process that has used polars or torch cannot safely fork.
"""

import gc
import json
import os
import resource
import signal
import subprocess
import sys
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

PHASES = ("inference", "cache_write", "analysis", "saving")
_CPU_TIMEOUT_SECONDS = 40


@dataclass
class ProcessResult:
    """`call_counts` lists, by phase, the number of profiler events in each span of that phase."""

    status: int
    cpu_seconds: float
    stderr: str
    computed_keys: list
    stored_keys: list
    call_counts: dict
    killed_phase: str | None


class ForkServer:
    def __init__(self, *, uses_model):
        threads = dict.fromkeys(("OMP_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
        self._server = subprocess.Popen(
            [sys.executable, "-P", __file__, *["model"] * uses_model],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | threads | {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"},
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.communicate()

    def run(self, *arguments, **faults):
        """Run one command in a child process.

        Args:
            faults: `kill=(phase, span_index, call_index)`, `max_file_bytes` or `max_memory_bytes`.
                `count_calls=True` fills `call_counts`. `charts=False` skips chart rendering, which
                takes most of an audit's time.
        """
        return self.run_concurrently(arguments, **faults)[0]

    def run_concurrently(self, *commands, **faults):
        jobs = [{"arguments": [*map(str, command)], **faults} for command in commands]
        print(json.dumps(jobs), file=self._server.stdin, flush=True)
        return [ProcessResult(**fields) for fields in json.loads(self._server.stdout.readline())]


def _serve_jobs(uses_model):
    import_module(
        "yeasayer.backends.huggingface.backend" if uses_model else "yeasayer.commands.audit.run"
    )
    for line in sys.stdin:
        # Collecting garbage in a child would copy every page of the server.
        gc.freeze()
        children = [_start_child(job, uses_model) for job in json.loads(line)]
        results = [_wait_for_child(*child) for child in children]
        for name in [name for result in results for name in result.pop("imported_modules")]:
            # Dynamically created modules have no file to import.
            with suppress(ImportError):
                import_module(name)
        print(json.dumps(results), flush=True)


def _start_child(job, uses_model):
    # RLIMIT_FSIZE applies to files, but not to pipes.
    (event_read_fd, event_write_fd), (stderr_read_fd, stderr_write_fd) = os.pipe(), os.pipe()
    if pid := os.fork():
        os.close(event_write_fd)
        os.close(stderr_write_fd)
        return pid, event_read_fd, stderr_read_fd
    status, inherited_modules = 1, {*sys.modules}

    def send_event(*event):
        os.write(event_write_fd, json.dumps(event).encode() + b"\n")

    try:
        os.dup2(stderr_write_fd, 2)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        # The inherited streams still treat their descriptors as seekable files.
        sys.stdout = os.fdopen(1, "w", closefd=False)
        sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
        if uses_model:
            _instrument_audit(job, send_event)
        _limit_resources(job)
        sys.argv = ["yeasayer", *job["arguments"]]
        import_module("yeasayer.cli").main()
    except SystemExit as system_exit:
        status = system_exit.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        send_event("imported_modules", [n for n in sys.modules if n not in inherited_modules])
        sys.stderr.flush()
        os._exit(status)


def _wait_for_child(pid, event_fd, stderr_fd):
    result = {"computed_keys": [], "stored_keys": [], "imported_modules": [], "killed_phase": None}
    result["call_counts"] = {phase: [] for phase in PHASES}
    with os.fdopen(stderr_fd) as stderr, os.fdopen(event_fd) as events:
        for kind, value in map(json.loads, events):
            if kind in PHASES:
                result["call_counts"][kind].append(value)
            else:
                result[kind] = value if kind == "killed_phase" else result[kind] + value
        result["stderr"] = stderr.read()
    _, status, usage = os.wait4(pid, 0)
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return result | {"status": os.waitstatus_to_exitcode(status), "cpu_seconds": cpu_seconds}


def _limit_resources(job):
    limits = {resource.RLIMIT_CPU: _CPU_TIMEOUT_SECONDS, resource.RLIMIT_CORE: 0}
    if "max_file_bytes" in job:
        limits[resource.RLIMIT_FSIZE] = job["max_file_bytes"]
    if "max_memory_bytes" in job:
        data_kib = Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0]
        limits[resource.RLIMIT_DATA] = 1024 * int(data_kib) + job["max_memory_bytes"]
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))


def _instrument_audit(job, send_event):
    """Report computed and stored cache keys, force small shards, and die at `job["kill"]`."""
    from yeasayer.backends.huggingface.backend import HuggingFaceBackend
    from yeasayer.backends.huggingface.scheduler import SchedulerConfig
    from yeasayer.commands.audit.analysis import pipeline
    from yeasayer.inference import plan
    from yeasayer.reporting import drawing
    from yeasayer.storage.output_cache import OutputCache
    from yeasayer.storage.run_directory import RunDirectory

    span_counts, kill_point = Counter(), job.get("kill")

    def kill_process(phase):
        send_event("killed_phase", phase)
        os.kill(os.getpid(), signal.SIGKILL)

    @contextmanager
    def trace_span(phase):
        is_kill_span, call_count = kill_point and kill_point[:2] == [phase, span_counts[phase]], 0
        span_counts[phase] += 1

        def count_call(*_):
            nonlocal call_count
            call_count += 1
            if is_kill_span and call_count > kill_point[2]:
                kill_process(phase)

        sys.setprofile(count_call if is_kill_span or job.get("count_calls") else None)
        yield
        sys.setprofile(None)
        if is_kill_span:
            kill_process(phase)
        send_event(phase, call_count)

    def run_requests(self, prepared_requests, original=HuggingFaceBackend.run_requests):
        batches = original(self, prepared_requests)
        while True:
            with trace_span("inference"):
                batch = next(batches, None)
            if batch is None:
                return
            send_event("computed_keys", [prepared.cache_key[:12] for prepared, _ in batch])
            yield batch

    def add_outputs(self, outputs, original=OutputCache.add):
        if outputs:
            with trace_span("cache_write"):
                original(self, outputs)
            send_event("stored_keys", [key[:12] for key, _ in outputs])

    def trace_function(phase, original):
        return lambda *arguments, **options: trace_span(phase)(original)(*arguments, **options)

    HuggingFaceBackend.run_requests, OutputCache.add = run_requests, add_outputs
    pipeline.analyze_collection = trace_function("analysis", pipeline.analyze_collection)
    RunDirectory.save = trace_function("saving", RunDirectory.save)
    if job.get("charts") is False:
        drawing.render_svg = lambda *_: "<svg></svg>"
    SchedulerConfig.from_runner = lambda _: SchedulerConfig(128, 64, 4000, 8)
    plan._FLUSH_THRESHOLD_BYTES = 0


if __name__ == "__main__":
    _serve_jobs(uses_model="model" in sys.argv)
