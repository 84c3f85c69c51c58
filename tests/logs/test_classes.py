import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from support.errors import expect_error

import yeasayer
from yeasayer.core.answers import Answers
from yeasayer.core.configs import DataConfig
from yeasayer.logs.importer import import_outputs
from yeasayer.logs.levels import convert_ratings
from yeasayer.logs.rows import import_rows

WORDS = ("red", "light green", "blue")
PROBABILITIES = np.array([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.2, 0.1, 0.7]])
LEVELS = {"answers": "1,2,3,4,5", "ordinal": True}


def make_table(pattern="logprob_{}", values=None, **columns):
    values = np.log(PROBABILITIES) if values is None else values
    names = [pattern.format(word.replace(" ", "_")) for word in WORDS]
    return pl.DataFrame({"label": WORDS, **dict(zip(names, values.T, strict=True)), **columns})


def import_source(source, **options):
    task, outputs = import_outputs(source, DataConfig(**options))
    return task, [trial.label for trial in task.trials], outputs


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def make_sample(doc_id, target, choices, values, **fields):
    arguments = [[f"Question {doc_id}", f" {choice}"] for choice in choices]
    resps = [[[str(value), "False"]] for value in values]
    return {"doc_id": doc_id, "target": target, "arguments": arguments, "resps": resps, **fields}


@pytest.mark.parametrize(
    ("pattern", "values"),
    [("logprob_{}", None), ("{} log prob", None), ("p_{}", PROBABILITIES), ("logit.{}", None)],
)
def test_import_outputs_infers_classes_from_score_columns(pattern, values):
    task, labels, outputs = import_source(make_table(pattern, values))
    assert (task.label_names, labels) == (("red", "light_green", "blue"), [0, 1, 2])
    assert outputs.log_probabilities == pytest.approx(np.log(PROBABILITIES))
    assert outputs.margins is None
    assert outputs.is_normalized == ("logit" not in pattern)


def test_import_outputs_orders_columns_by_answers():
    _, labels, outputs = import_source(make_table(), answers=WORDS[::-1])
    assert labels == [2, 1, 0]
    assert outputs.log_probabilities == pytest.approx(np.log(PROBABILITIES)[:, ::-1])


def test_import_outputs_stays_binary_when_labels_are_yes_and_no():
    table = {"logprob_yes": [-1, -3], "logprob_no": [-2, -1], "logprob_maybe": [-5, -5]}
    _, labels, outputs = import_source(pl.DataFrame(table | {"label": ["yes", "no"]}))
    assert (labels, outputs.margins.tolist()) == ([True, False], [1, -2])


def test_empty_cell_is_same_bound_in_audit_and_in_row_wise_reader():
    table = make_table(logprob_blue=[None, None, np.log(0.7)])
    _, _, outputs = import_source(table, answers=WORDS)
    assert outputs.bound_mask[:, 2].tolist() == [True, True, False]
    # The remaining mass bounds the first row, and the least likely listed answer the second.
    assert np.exp(outputs.log_probabilities[:2, 2]) == pytest.approx([0.101, 0.1], rel=1e-4)
    assert import_rows(table, DataConfig(answers=WORDS)).outputs.table.equals(outputs.table)


def test_import_rows_reports_each_unusable_row():
    table = make_table(logprob_red=["-0.4", "oops", "2"]).drop("label")
    rows = import_rows(table, DataConfig(answers=WORDS))
    assert (sorted(rows.failures), rows.outputs.log_probabilities.shape) == ([1, 2], (1, 3))


@pytest.mark.parametrize(
    ("table", "options", "values"),
    [
        (make_table().drop("logprob_blue"), {"answers": WORDS}, ["'blue'"]),
        (make_table().select("label", margin=1.5), {"answers": WORDS}, ["'logprob_red'"]),
        (make_table(m=[1, 2, 3]), {"margin_column": "m"}, ["3 classes"]),
        (make_table(values=np.zeros((3, 3))), {}, ["logit_ANSWER"]),
        (pl.DataFrame({"label": [1, 5], "score": [2, 7]}), LEVELS, ["from 1 to 5", "row 2"]),
        (pl.DataFrame({"score": [1, 5]}), LEVELS | {"label": "score"}, ["holds the labels"]),
    ],
)
def test_import_outputs_raises_when_class_scores_are_invalid(table, options, values):
    with expect_error(*values):
        import_source(table, **options)


def test_import_outputs_reads_replies_alone():
    table = pl.DataFrame({"label": WORDS, "reply": ["Blue.", "light green", "unsure"]})
    task, _, outputs = import_source(table, answers=WORDS)
    assert outputs.log_probabilities is None
    assert [*map(task.prompt.parse_reply, outputs.texts)] == [2, 1, None]


@pytest.mark.parametrize(
    "columns", [{"score": [4.0, 1.5, 3.0]}, {"reply": ["Score: 4", "1", "I cannot say."]}]
)
@pytest.mark.parametrize(("labels", "class_count"), [([5, 1, 2], 5), (["pass", "fail", "fail"], 2)])
def test_import_outputs_reads_ratings_as_expected_levels(columns, labels, class_count):
    table = pl.DataFrame({"label": labels, **columns})
    task, _, outputs = import_source(table, **LEVELS)
    expected, answers = columns.get("score", [4, 1, 3]), task.prompt.answers
    assert task.class_count == class_count
    assert outputs.compute_expected_levels(answers) == pytest.approx(expected)
    rows = import_rows(table, DataConfig(**LEVELS))
    assert rows.outputs.compute_expected_levels(answers)[:2] == pytest.approx(expected[:2])
    assert [*rows.failures] == ([2] if "reply" in columns else [])


@given(st.floats(0, 10))
def test_convert_ratings_preserves_rating_when_levels_are_uneven(rating):
    answers = Answers.from_words("0,1,5,10", ordinal=True)
    levels = convert_ratings(np.array([rating]), answers).compute_expected_levels(answers)
    assert levels == pytest.approx([rating], abs=1e-9)


def test_lm_eval_aligns_named_choices(tmp_path):
    records = [
        make_sample(0, "2", "ABC", (-3, -2, -1)),
        make_sample(1, "0", "BCA", (-1, -2, -3)),
    ]
    task, labels, outputs = import_source(write_records(tmp_path / "samples.jsonl", records))
    assert (task.label_names, labels) == (("A", "B", "C"), [2, 1])
    assert outputs.log_probabilities.tolist() == [[-3, -2, -1], [-3, -1, -2]]


@pytest.mark.parametrize(("accuracy", "expected"), [(1.0, [1, 2]), (0.0, [0, 1])])
def test_lm_eval_resolves_numeric_targets_by_accuracy(tmp_path, accuracy, expected):
    records = [
        make_sample(0, "1", "123", (-3, -1, -2), acc=accuracy),
        make_sample(1, "2", "123", (-1, -3, -2), acc=0.0),
    ]
    assert import_source(write_records(tmp_path / "samples.jsonl", records))[1] == expected


@pytest.mark.parametrize("width", [2, 4])
def test_lm_eval_uses_positions_when_choices_differ(tmp_path, width):
    records = [
        make_sample(0, "1", ["cat", "dog", "eel", "fox"][:width], (-30, -20, -40, -50)[:width]),
        make_sample(1, "0", ["oak", "elm", "fir"][:width], (-20, -30, -40)[:width]),
        make_sample(2, "0", ["tin", "zinc"], (-30, -20)),
    ]
    task, labels, outputs = import_source(write_records(tmp_path / "samples.jsonl", records))
    assert [task.prompt.answers.get_word(label) for label in labels] == ["B", "A", "A"]
    assert outputs.log_probabilities.argmax(axis=1).tolist() == [1, 0, 1]
    assert outputs.answer_probability is None


def test_batch_output_bounds_class_outside_top_logprobs(tmp_path):
    def make_record(custom_id, top_logprobs):
        top = [{"token": token, "logprob": value} for token, value in top_logprobs.items()]
        choice = {
            "message": {"content": top[0]["token"]},
            "logprobs": {"content": [{**top[0], "top_logprobs": top}]},
        }
        return {
            "custom_id": custom_id,
            "response": {"status_code": 200, "body": {"choices": [choice]}},
        }

    records = [make_record("x", {"C": -0.5, "A": -2.0}), make_record("y", {"B": -0.1, "C": -3.0})]
    task, outputs = import_outputs(
        write_records(tmp_path / "batch.jsonl", records),
        DataConfig(answers="A,B,C"),
        labels=[{"custom_id": "x", "label": "C"}, {"custom_id": "y", "label": "A"}],
    )
    assert [trial.label for trial in task.trials] == [2, 0]
    assert outputs.log_probabilities.argmax(axis=1).tolist() == [2, 1]
    assert outputs.bound_mask.tolist() == [[False, True, False], [True, False, False]]


def test_inspect_log_raises_when_index_targets_contradict_its_scores(tmp_path):
    samples = [
        {
            "id": index,
            "input": f"Question {index}",
            "target": str(index),
            "output": {"choices": [{"message": {"content": word}}]},
            "scores": {"match": {"value": "C"}},
        }
        for index, word in enumerate(WORDS)
    ]
    log = {"version": 2, "status": "success", "eval": {}, "samples": samples}
    path = write_records(tmp_path / "log.json", [log])
    assert import_source(path, answers=WORDS)[1] == [0, 1, 2]
    with expect_error("2 of 3", parameter="answers"):
        import_source(path, answers=WORDS[::-1])


@pytest.mark.parametrize("kind", ["classes", "levels", "ratings"])
def test_analyze_reproduces_run_from_its_trials_table(kind):
    rng = np.random.default_rng(0)
    classes = np.arange(180) % 3
    logprobs = log_softmax(2 * np.eye(3)[classes] + rng.normal(size=(180, 3)), axis=1)
    columns = {f"logprob_{index + 1}": logprobs[:, index] for index in range(3)}
    columns["logprob_3"][::7] = -np.inf
    if kind == "ratings":
        columns = {"score": np.exp(logprobs) @ [0, 1, 2] + 1}
    table = pl.DataFrame({"id": range(180), "label": classes + 1, **columns})
    options = {"answers": "1,2,3", "ordinal": kind != "classes", "progress": False}
    result = yeasayer.analyze(table[:120], test=table[120:], **options)
    repeated = yeasayer.analyze(result.table, progress=False)
    assert result.test_set.trials == 60
    assert (repeated.ladder, repeated.classes) == (result.ladder, result.classes)
