import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.errors import expect_error

import yeasayer
from yeasayer.core.configs import DataConfig
from yeasayer.logs.importer import import_outputs
from yeasayer.logs.rows import import_rows

LOGS = Path(__file__).parents[1] / "fixtures" / "logs"


def get_labels(task):
    return [trial.label for trial in task.trials]


def write_harness_log(directory, rows):
    records = [
        {"doc_id": index, "target": target, "arguments": [[f"Q{index}", {}]], "resps": [[reply]]}
        | {"exact_match": score}
        for index, (target, reply, score) in enumerate(rows)
    ]
    path = directory / "samples.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    return path


def write_inspect_log(directory, rows):
    samples = [
        {"id": index, "input": f"Q{index}", "target": target, "scores": {"s": {"value": score}}}
        | {"output": {"choices": [{"message": {"content": reply}, "stop_reason": stop_reason}]}}
        for index, (target, reply, score, stop_reason) in enumerate(rows)
    ]
    path = directory / "log.json"
    path.write_text(json.dumps({"version": 2, "status": "success", "eval": {}, "samples": samples}))
    return path


def test_import_raises_when_reply_column_is_ambiguous():
    rows = {
        "label": ["toxic", "clean"] * 2,
        "response": ["No, you fool.", "Thanks.", "Go away.", "Hello."],
        "grader": ["toxic", "clean", "clean", "clean"],
    }
    with expect_error("'grader'", parameter="reply_column"):
        import_outputs(rows, DataConfig(positive="toxic"))
    assert (
        import_outputs(rows, DataConfig(positive="toxic", reply_column="grader"))[1].texts
        == rows["grader"]
    )
    with expect_error(parameter="reply_column"):
        import_outputs(rows, DataConfig(positive="toxic", reply_column="label"))


def test_margin_column_names_or_ignores_scores():
    rows = {"label": [1, 0], "margin": [2, 3], "gap": [1, -1], "judge_reply": ["yes", "no"]}
    with expect_error(parameter="margin_column"):
        import_outputs(rows)
    assert import_outputs(rows, DataConfig(margin_column="none"))[1].margins is None
    assert import_outputs(rows, DataConfig(margin_column="gap"))[1].margins.tolist() == [1, -1]
    assert import_outputs(rows, DataConfig(margin_column="margin"))[1].margins.tolist() == [2, 3]
    task, outputs = import_outputs(rows, DataConfig(reply_column="none"))
    assert outputs.texts is None
    assert "--margin-column" in task.notes[-1]


@pytest.mark.parametrize("choices", [("yes", "no"), ("no", "yes")])
def test_index_targets_follow_exact_match(tmp_path, choices):
    rows = [("0", choices[0], 1.0), ("1", choices[1], 1.0), ("1", choices[0], 0.0)]
    task, _ = import_outputs(write_harness_log(tmp_path, rows))
    assert get_labels(task) == [choices[index] == "yes" for index in (0, 1, 1)]


def test_index_targets_raise_when_score_does_not_orient_them(tmp_path):
    path = write_harness_log(tmp_path, [("0", " Yes.", 0.0), ("1", " No.", 0.0)])
    with expect_error(parameter="positive"):
        import_outputs(path)
    assert get_labels(import_outputs(path, DataConfig(positive="0"))[0]) == [True, False]
    with expect_error("1 of 2", parameter="positive"):
        import_outputs(write_harness_log(tmp_path, [("0", "yes", 1.0), ("0", "no", 1.0)]))


def test_inspect_json_raises_when_labels_contradict_score(tmp_path):
    path = write_inspect_log(tmp_path, [("A", "yes", "C", "stop"), ("B", "no", "C", "stop")])
    assert get_labels(import_outputs(path, DataConfig(positive="A"))[0]) == [True, False]
    with expect_error("2 of 2", parameter="positive"):
        import_outputs(path, DataConfig(positive="B"))


def test_inspect_formats_give_same_outputs(tmp_path):
    inspect_log = pytest.importorskip("inspect_ai.log")
    archive = LOGS / "inspect.eval"
    inspect_log.write_eval_log(inspect_log.read_eval_log(archive), tmp_path / "a.json")
    (tmp_path / "a.eval.gz").write_bytes(gzip.compress(archive.read_bytes()))
    expected_task, expected = import_outputs(archive)
    for name in ("a.json", "a.eval.gz"):
        task, outputs = import_outputs(tmp_path / name)
        assert task.trials == expected_task.trials
        assert outputs.table.equals(expected.table)


def test_result_counts_ambiguous_and_truncated_replies(tmp_path):
    rows = [
        ("yes", "Yes, since the", "C", "max_tokens"),
        ("yes", "It could be yes. But the", "I", "max_tokens"),
        ("no", "Style: yes\nFacts: no", "I", "stop"),
        ("no", "No", "C", "stop"),
    ]
    result = yeasayer.analyze(write_inspect_log(tmp_path, rows), progress=False)
    replies = result.replies
    assert (replies.positive, replies.neither, replies.ambiguous, replies.cut_off) == (1, 2, 1, 1)
    assert any("--max-new-tokens" in note for note in result.notes)
    assert yeasayer.analyze(result.table, progress=False).replies == replies


def test_diagnosis_reports_constant_margin():
    result = yeasayer.analyze({"label": [0, 1] * 10, "margin": [-0.3] * 20}, progress=False)
    assert "-0.3" in result.diagnosis
    assert "groups" not in result.next_step


@pytest.mark.parametrize(
    "columns",
    [
        {"margin": [100, -100, 2]},
        {"logprob_yes": [0, -100, -0.1], "logprob_no": [-100, 0, -3]},
    ],
)
def test_clipped_scores_are_bounds(columns):
    table = import_outputs({"label": [1, 0, 1], **columns})[1].table
    assert table["negative_is_bound"].to_list() == [True, False, False]
    assert table["positive_is_bound"].to_list() == [False, True, False]


def test_import_rows_keeps_every_row(tmp_path):
    path = tmp_path / "scores.csv"
    path.write_text("id,p_yes\n4,1.0\n4,\n2,high\n9,1.5\n,\n1,0.999999\n")
    rows = import_rows(path)
    assert rows.table.frame["id"].to_list() == ["4", "4", "2", "9", "", "1"]
    assert sorted(rows.failures) == [1, 2, 3, 4]
    assert rows.outputs.margins[0] > rows.outputs.margins[1]
    path.write_text("id,p_yes\n")
    assert import_rows(path).outputs.table.height == 0


CELLS = st.sampled_from(["", "0", "1", "0.3", "-0.5", "-7", "-inf", "inf", "-9999", "x"])


@pytest.mark.parametrize("names", [["margin"], ["p_yes"], ["logprob_yes", "logprob_no"]])
@settings(derandomize=True, max_examples=12, deadline=None)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=2, max_size=4))
def test_import_rows_reads_each_row_independently(names, cells):
    records = [dict(zip(names, row, strict=False)) for row in cells]
    combined, individual = import_rows(records), [import_rows([record]) for record in records]
    assert set(combined.failures) == {index for index, row in enumerate(individual) if row.failures}
    assert combined.outputs.table.rows() == [
        output_row for row in individual for output_row in row.outputs.table.rows()
    ]
