"""Two audits of one tiny model, and the invariants of their run directory after a fault."""

import random
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl
from support.fork_server import ForkServer
from support.tiny_models import make_answering_model, save_tiny_model

import yeasayer

# The first word of a prompt occurs in the files of its run, and so identifies that run.
PROMPTS = {"Alpha": "Alpha: true? {statement}", "Bravo": "Bravo: true? {statement}"}
SAVED_FILENAMES = (
    *("collection.json", "trials.parquet", "threshold.json", "probe.safetensors"),
    *("report.html", "result.json"),
)


def load_margins(run_directory):
    return pl.read_parquet(run_directory / "trials.parquet")["margin"].to_numpy()


def find_partial_files(run_directory):
    return [*run_directory.rglob("*.partial*")]


def _make_claims(model):
    """Label claims by the model's margins under both prompts, so that each run saves a rule."""
    rng = random.Random(0)
    endings = ("the city", "a word", "true", "one")
    texts = [f"{rng.randrange(10**6)} is {rng.choice(endings)}" for _ in range(160)]
    rows = pl.DataFrame({"statement": texts})
    fast_options = {"labelled": False, "states": False, "max_new_tokens": 0, "progress": False}
    total_margins = sum(
        yeasayer.collect(model, rows, prompt=prompt, **fast_options).outputs.margins
        for prompt in PROMPTS.values()
    )
    ranked = rows.with_columns(label=total_margins > np.median(total_margins))[
        np.argsort(total_margins)
    ]
    return pl.concat([ranked.head(20), ranked.tail(20)])


@dataclass
class AuditRunner:
    """Runs audits with faults. Each prompt's fault-free reference run is in `root / name`."""

    fork_server: ForkServer
    root: Path
    reference_results: dict = field(default_factory=dict)

    def __post_init__(self):
        _make_claims(save_tiny_model(self.root / "model", make_answering_model())).write_csv(
            self.root / "claims.csv"
        )
        # Most calls of the first run are imports, so only later runs count them.
        for index, name in enumerate(PROMPTS):
            result = self.reference_results[name] = self.run(
                name, self.root / name, count_calls=index > 0
            )
            assert result.status == 0, result.stderr
            assert all((self.root / name / filename).exists() for filename in SAVED_FILENAMES)
        assert (
            np.abs(load_margins(self.root / "Alpha") - load_margins(self.root / "Bravo")).max()
            > 0.01
        )

    def build_command(self, name, run_directory):
        sources = (self.root / "model", self.root / "claims.csv")
        fast_options = ("--max-new-tokens", 2, "--no-controls", "--json")
        return ("audit", *sources, "--prompt", PROMPTS[name], "--out", run_directory, *fast_options)

    def run(self, name, run_directory, *, charts=False, **faults):
        return self.fork_server.run(
            *self.build_command(name, run_directory), charts=charts, **faults
        )

    def copy_reference(self, name, run_directory):
        return shutil.copytree(self.root / name, run_directory, dirs_exist_ok=True)

    def identify_run(self, run_directory):
        """Return the one run that wrote all saved files. With result.json, none may be missing."""
        existing_paths = [
            run_directory / name for name in SAVED_FILENAMES if (run_directory / name).exists()
        ]
        assert (
            len(existing_paths) == len(SAVED_FILENAMES)
            or not (run_directory / "result.json").exists()
        )
        run_names = {self._identify_file(path) for path in existing_paths}
        assert len(run_names) <= 1, f"{run_directory} contains files of two runs"
        return next(iter(run_names), None)

    def resume_audit(self, name, run_directory, stored_keys, **options):
        """Repeat the audit, asserting that it recomputes none of `stored_keys`.

        Returns the process result and the largest margin difference from the reference run.
        """
        result = self.run(name, run_directory, **options)
        assert result.status == 0, result.stderr
        assert not {*result.computed_keys} & {*stored_keys}
        assert (run_directory / "result.json").exists()
        assert self.identify_run(run_directory) == name
        assert not find_partial_files(run_directory)
        return result, self._compute_max_margin_error(run_directory, name)

    def _compute_max_margin_error(self, run_directory, name):
        return np.abs(load_margins(run_directory) - load_margins(self.root / name)).max()

    def _identify_file(self, path):
        if path.suffix == ".parquet":
            [run_name] = [
                name for name in PROMPTS if self._compute_max_margin_error(path.parent, name) < 1e-3
            ]
        else:
            [run_name] = [name for name in PROMPTS if f"{name}: true".encode() in path.read_bytes()]
        return run_name
