"""A repeated analysis reuses probes and charts, but only if nothing that they depend on changed."""

import shutil

import numpy as np
import polars as pl
import pytest

import yeasayer
from yeasayer.commands import base
from yeasayer.probes import nested
from yeasayer.reporting import drawing
from yeasayer.storage.run_directory import RunDirectory

TRIAL_COUNT = 36


@pytest.fixture(name="work")
def record_work(monkeypatch):
    """Record "fit" for each nested probe that is fitted, and "chart" for each rendered chart."""
    work, create_plan = [], nested.FitPlan

    def create_recorded_plan(*arguments):
        work.append("fit")
        return create_plan(*arguments)

    def render_data(chart, _):
        work.append("chart")
        return f"<svg>{hash(str(chart))}</svg>".encode()

    monkeypatch.setattr(nested, "FitPlan", create_recorded_plan)
    monkeypatch.setattr(drawing._RENDERER, "render_chart", render_data)
    monkeypatch.setattr(drawing, "set_text_lengths", lambda svg, _: svg)
    return work


def analyze_into(run_directory, state_shift=0.0, flipped_row=-1, **options):
    rng, rows = np.random.default_rng(0), np.arange(TRIAL_COUNT)
    labels = rows % 2 == 0
    states = rng.normal(size=(TRIAL_COUNT, 2, 3)) + labels[:, None, None]
    states[-1, -1, -1] += state_shift
    margins = rng.normal(size=TRIAL_COUNT) + labels
    table = {"label": labels ^ (rows == flipped_row), "margin": margins, "group": rows // 12}
    RunDirectory(run_directory).initialize_directory()  # As inference does.
    yeasayer.analyze(
        pl.DataFrame(table), states=states, out=run_directory, progress=False, **options
    )
    return [
        (run_directory / name).read_bytes()
        for name in ("result.json", "report.html", "trials.parquet")
    ]


def test_repeated_analysis_fits_and_renders_nothing_and_writes_same_files(tmp_path, work):
    expected = analyze_into(tmp_path)
    assert set(work) == {"fit", "chart"}
    work.clear()

    assert analyze_into(tmp_path) == expected
    assert work == []


@pytest.mark.parametrize("change", [{"state_shift": 3}, {"flipped_row": 5}, {"probe_c": "0.01"}])
def test_analysis_matches_new_directory_when_input_changes(change, tmp_path, work):
    earlier = analyze_into(tmp_path / "used")

    assert analyze_into(tmp_path / "used", **change) == analyze_into(tmp_path / "new", **change)
    assert earlier[2] != (tmp_path / "used" / "trials.parquet").read_bytes()


def test_cache_is_ignored_in_copied_directory_and_after_code_changes(tmp_path, work, monkeypatch):
    analyze_into(tmp_path / "run")
    expected = work.copy()
    work.clear()

    analyze_into(shutil.copytree(tmp_path / "run", tmp_path / "copy"))
    monkeypatch.setattr(base, "describe_environment", lambda: ["other code"])
    analyze_into(tmp_path / "run")

    assert work == expected * 2
