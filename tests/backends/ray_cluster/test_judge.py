"""`Judge` and `estimate` on a real local Ray cluster, compared with a single process."""

import gc
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import psutil
import pytest
import ray
from support.clusters import assert_verdicts_match, find_ray_processes, make_rows, use_test_token
from support.command import run_cli
from support.errors import expect_error
from support.tiny_models import make_answering_model, save_tiny_model

import yeasayer
from yeasayer import Judge
from yeasayer.backends.ray_cluster.session import open_session
from yeasayer.backends.ray_cluster.worker_pool import WorkerPool
from yeasayer.commands.judge import scorers
from yeasayer.core.pairs import SWAPPED

# By kind of judge: its labels, and the options of its audit.
KINDS = {
    "binary": (("true", "false"), {"answers": "Yes,No"}),
    "classes": (("A", "B", "C"), {"answers": "A,B,C"}),
    "scores": (("1", "2", "3"), {"answers": "1,2,3", "ordinal": True}),
    "pairs": (("A", "B"), {"pair": "text,other_text", "answers": "A,B"}),
}


def make_kind_rows(kind, row_count, seed):
    rows = make_rows(row_count, KINDS[kind][0], seed)
    other_texts = make_rows(row_count, "abc", seed + 10)["text"]
    return rows.with_columns(other_text=other_texts) if kind == "pairs" else rows


def run_audit(kind, directory):
    options = {"max_new_tokens": 0, "controls": False, "progress": False, **KINDS[kind][1]}
    words = options["answers"].split(",")
    model = save_tiny_model(directory / "model", make_answering_model(words=words))
    rows = make_kind_rows(kind, 90, 0).drop("label")
    # An audit saves a threshold only if the labels are related to the model's outputs.
    collection = yeasayer.collect(model, rows, labelled=False, **options)
    values = collection.outputs.log_probabilities
    if kind == "pairs":
        values = values - collection.variants[SWAPPED].log_probabilities
    values = values - values.mean(axis=1, keepdims=True)
    labels = pl.Series(KINDS[kind][0])[(values - np.median(values, axis=0)).argmax(axis=1)]
    return yeasayer.audit(model, rows.with_columns(label=labels), out=directory / "run", **options)


@pytest.fixture(scope="module", name="run_path")
def audit_binary_judge(tmp_path_factory):
    return run_audit("binary", tmp_path_factory.mktemp("binary")).folder


@pytest.fixture(autouse=True)
def _use_small_batches(monkeypatch):
    monkeypatch.setattr(scorers, "JUDGE_BATCH_SIZE", 2)
    with use_test_token():
        yield


@pytest.fixture(name="call_counts")
def count_pool_calls(monkeypatch):
    call_counts = dict.fromkeys(["_start_worker", "run_partitions"], 0)

    def wrap_method(method):
        def count_call(*arguments, **keywords):
            call_counts[method.__name__] += 1
            return method(*arguments, **keywords)

        return count_call

    for name in call_counts:
        monkeypatch.setattr(WorkerPool, name, wrap_method(getattr(WorkerPool, name)))
    return call_counts


def test_judge_keeps_one_pool_for_all_batches_and_threads(run_path, call_counts):
    rows, stdout = make_kind_rows("binary", 40, 1), sys.stdout
    expected = Judge(run_path, repair="probe", store=False).judge_table(rows)
    with Judge(run_path, repair="probe", store=False, ray="local") as judge:
        assert not ray.is_initialized()
        # The cluster must outlive the thread whose call starts it.
        with ThreadPoolExecutor(1) as executor:
            verdict = executor.submit(judge, rows["text"][0]).result()
        processes = find_ray_processes()
        assert sys.stdout is stdout
        assert_verdicts_match(judge.judge_table(rows), expected)
    assert verdict.probability == pytest.approx(expected["probability"][0], abs=1e-3)
    assert call_counts == {"_start_worker": 1, "run_partitions": 4}
    assert not ray.is_initialized()
    assert processes
    assert not psutil.wait_procs(processes, timeout=60)[1]


def test_judge_rejects_workers_without_ray(run_path):
    with expect_error("ray", parameter="workers"):
        Judge(run_path, workers=2)


@pytest.mark.slow
def test_judge_reconnects_after_shutdown_and_disconnects_when_collected(run_path, call_counts):
    judge = Judge(run_path, repair="probe", store=False, ray="local")
    margin = judge("the capital").margin
    ray.shutdown(wait_for_processes=True)
    assert judge("the capital").margin == pytest.approx(margin, abs=1e-3)
    assert call_counts["_start_worker"] == 2
    del judge
    gc.collect()
    assert not ray.is_initialized()


@pytest.mark.slow
class TestInOpenSession:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def _start_cluster(cls):
        with use_test_token(), open_session("local"):
            yield

    @pytest.mark.parametrize("kind", KINDS)
    def test_judge_command_matches_single_process(self, kind, tmp_path, call_counts):
        run_path, rows = run_audit(kind, tmp_path).folder, make_kind_rows(kind, 40, 1)
        rows.write_csv(input_path := tmp_path / "new.csv")
        output_path = tmp_path / "verdicts.parquet"
        for repair in ("both-orders" if kind == "pairs" else "threshold", "probe"):
            flags = ["--repair", repair, "--out", output_path, "--json"]
            result = run_cli("judge", run_path, input_path, *flags, "--ray", "auto", "--workers", 1)
            assert result.status == 0, result.err
            assert json.loads(result.out)["rows"] == 40
            expected = Judge(run_path, repair=repair, store=False).judge_table(rows)
            assert_verdicts_match(pl.read_parquet(output_path), expected)
        assert call_counts == {"_start_worker": 2, "run_partitions": 6}
        assert ray.is_initialized()

    def test_estimate_matches_single_process(self, run_path, call_counts):
        rows = make_kind_rows("binary", 60, 2)
        options = {"run": run_path, "repair": "probe", "progress": False}
        actual = yeasayer.estimate(rows, ray="auto", **options)
        assert call_counts == {"_start_worker": 1, "run_partitions": 4}
        verdicts = Judge(run_path, repair="probe", store=False).judge_table(rows)
        expected = yeasayer.estimate(verdicts.with_columns(rows["label"]), **options)
        assert actual.rate.value == pytest.approx(expected.rate.value, abs=1e-3)
