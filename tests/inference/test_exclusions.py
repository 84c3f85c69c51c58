"""Trials that cannot run, in `audit`, `collect`, `calibrate` and `InferencePlan`."""

import pytest
from support.errors import expect_error
from support.mock_server import MODEL, make_error_response
from support.server_backend import create_server_backend, make_server_requests
from support.synthetic_margins import make_biased_server, make_statement_rows

import yeasayer
from yeasayer import Prompt, Task, Trial
from yeasayer.core.exclusions import exclude_trials
from yeasayer.core.progress import Progress
from yeasayer.inference.plan import run_cached_inference
from yeasayer.storage.run_directory import RunDirectory


def reject_prompt(call):
    if "FORBIDDEN" in call.prompt:
        return make_error_response(400, "The prompt was filtered.", code="content_filter")
    return None


@pytest.fixture(name="server")
def start_server():
    with make_biased_server() as server:
        server.script = reject_prompt
        yield server


def make_rows(suffixes):
    rows = [row | {"id": f"r{index}"} for index, row in enumerate(make_statement_rows(40))]
    for index, suffix in suffixes.items():
        rows[index]["statement"] += suffix
    return rows


def test_audit_excludes_failed_trials_without_resending_requests(server):
    rows = make_rows({3: " FORBIDDEN", 8: " <s>20</s>"})
    result = yeasayer.audit(MODEL, rows, server=server.url, repairs="all", progress=False)
    ids = [trial.id for trial in result._analysis.collection.task.trials]
    assert ids == [row["id"] for row in rows if row["id"] not in ("r3", "r8")]
    assert any("2 of 40" in note and "'r3', 'r8'" in note for note in result.notes)
    prompts = [call.prompt for call in server.generations]
    assert sum("FORBIDDEN" in prompt for prompt in prompts) == 1
    assert not any("<s>20" in prompt for prompt in prompts)
    assert len(prompts) - len(set(prompts)) <= 1  # The preflight sends one prompt twice.


def test_collect_excludes_failed_trials_from_examples(server):
    options = {"server": server.url, "shots": 2, "repairs": "margins", "progress": False}
    [(example, _), _] = yeasayer.collect(MODEL, make_rows({}), **options).setup.examples
    index = next(
        row_index for row_index, row in enumerate(make_rows({})) if row["statement"] in example
    )
    collection = yeasayer.collect(MODEL, make_rows({index: " <s>"}), **options)
    assert len(collection.task.trials) == 37


def test_calibrate_counts_only_the_rows_that_ran(server):
    rows = make_rows({0: " FORBIDDEN", 1: " FORBIDDEN"})
    result = yeasayer.calibrate(MODEL, rows, base_rate=0.5, server=server.url, progress=False)
    assert (result.rows, result.true_rows) == (38, 19)
    assert any("2 of 40" in note for note in result.notes)


def test_collect_sends_nothing_when_many_trials_cannot_run(server):
    rows = make_rows(dict.fromkeys(range(5), " <s>"))
    with expect_error("5 of 40"):
        yeasayer.collect(MODEL, rows, server=server.url, progress=False)
    assert not any(row["statement"] in call.prompt for row in rows for call in server.generations)


def test_collect_stops_early_when_the_server_rejects_many_trials(server):
    rows = make_rows(dict.fromkeys(range(40), " FORBIDDEN"))
    with expect_error("of 40"):
        yeasayer.collect(MODEL, rows, server=server.url, concurrency=1, progress=False)
    assert len(server.generations) < 15


def test_run_cached_inference_names_rejected_trial_and_caches_no_failure(server, tmp_path):
    requests = make_server_requests(3)
    server.script = lambda call: (
        make_error_response(400, "Filtered.", code="content_filter")
        if "001" in call.prompt
        else None
    )
    with expect_error("statement 001"):
        run_cached_inference(
            create_server_backend(server), RunDirectory(tmp_path), requests, Progress()
        )
    server.script = None
    outputs = run_cached_inference(
        create_server_backend(server), RunDirectory(tmp_path), requests, Progress()
    )
    assert len(outputs.margins) == 3


def test_exclude_trials_bounds_the_change_in_balanced_accuracy():
    trials = tuple(Trial(str(index), "", index < 4, {}) for index in range(24))
    task = exclude_trials(Task("rare", trials, Prompt("")), {"0": "Too long.", "9": "Too long."})
    assert len(task.trials) == 22
    assert "15.0 points" in task.notes[0]  # (1/4 + 1/20) / 2
