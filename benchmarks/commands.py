"""Whole commands against an earlier commit: `python -m benchmarks.commands`.

Both versions run with the installed libraries, and with the model already downloaded.
"""

import argparse
import subprocess
import tarfile
from functools import partial
from io import BytesIO
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.inputs import write_claims
from benchmarks.timing import measure_command, measure_median_times

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
REPOSITORY = Path(__file__).parents[1]
TARGETS = {"demo": 1.3, "cached": 3}


def extract_source(commit, directory):
    command = ["git", "-C", REPOSITORY, "archive", commit, "src"]
    archive = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    with tarfile.open(fileobj=BytesIO(archive)) as file:
        file.extractall(directory)
    return directory / "src"


def run_audit(source, task, get_output_directory):
    measure_command("audit", MODEL, task, "--out", get_output_directory(), python_path=source)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.commands", description=__doc__)
    parser.add_argument("--baseline", default="1859f58", help="the earlier commit")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with TemporaryDirectory() as temporary:
        directory = Path(temporary)
        sources = REPOSITORY / "src", extract_source(options.baseline, directory)
        claims = write_claims(directory / "claims.csv", 100)
        new_directories = (directory / f"run-{index}" for index in count())
        cached_audits = [
            partial(run_audit, source, claims, lambda path=path: path)
            for source, path in zip(sources, new_directories, strict=False)
        ]
        # This fills the output caches, and compiles each version's bytecode.
        for run_cached_audit in cached_audits:
            run_cached_audit()
        demos = [
            partial(run_audit, source, "facts", new_directories.__next__) for source in sources
        ]
        passed = True
        for name, functions in (("cached", cached_audits), ("demo", demos)):
            (seconds, _), (baseline_seconds, _) = measure_median_times(functions, options.repeats)
            print(
                f"{name}: {seconds:.1f} s against {baseline_seconds:.1f} s at {options.baseline}, "
                f"{baseline_seconds / seconds:.2f} times as fast (target {TARGETS[name]}).",
                flush=True,
            )
            passed &= baseline_seconds / seconds >= TARGETS[name]
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
