"""Import replies whose verdict is not their first token."""

import json

import numpy as np
import polars as pl
import pytest
from support.errors import expect_error
from support.json_judge import make_json_choice
from support.synthetic_margins import make_margin_table

import yeasayer
from yeasayer.core.configs import DataConfig
from yeasayer.logs.importer import import_outputs

TABLE = make_margin_table(60, gap=4.0)
MARGINS = TABLE["margin"].to_list()
LABELS = TABLE.select("label", custom_id=pl.int_range(pl.len()).cast(pl.String))
# The reason quotes an answer, which must not be scored.
REASON = "yes or no"


def write_batch(path, margins):
    bodies = ({"choices": [make_json_choice(margin, REASON)]} for margin in margins)
    records = (
        {"custom_id": str(index), "response": {"status_code": 200, "body": body}}
        for index, body in enumerate(bodies)
    )
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.mark.parametrize(
    "options", [{}, {"verdict_field": "verdict"}, {"verdict_after": "verdict"}]
)
def test_batch_margin_is_taken_at_verdict_token(tmp_path, options):
    path = write_batch(tmp_path / "batch.jsonl", MARGINS)
    task, outputs = import_outputs(path, DataConfig(**options), labels=LABELS)
    assert outputs.margins == pytest.approx(MARGINS)
    assert [*map(task.prompt.parse_reply, outputs.texts)] == [margin > 0 for margin in MARGINS]


def test_inspect_margin_is_taken_at_verdict_token(tmp_path):
    samples = [
        {
            "id": index,
            "input": f"Question {index}",
            "target": "yes" if label else "no",
            "output": {"choices": [make_json_choice(margin, REASON)]},
        }
        for index, (label, margin, _) in enumerate(TABLE.iter_rows())
    ]
    path = tmp_path / "log.json"
    path.write_text(json.dumps({"version": 2, "status": "success", "eval": {}, "samples": samples}))
    task, outputs = import_outputs(path)
    assert task.prompt.verdict_position.field == "verdict"
    assert outputs.margins == pytest.approx(MARGINS)


def test_rule_from_log_applies_its_position_to_new_log(tmp_path):
    path = write_batch(tmp_path / "batch.jsonl", [None, *MARGINS[1:]])
    result = yeasayer.analyze(path, labels=LABELS, out=tmp_path / "run", progress=False)
    summary = result.verdict_position
    assert (result.trials, summary.missing, summary.excluded) == (60, 1, 0)
    assert result.replies.neither == 1
    new_path = write_batch(tmp_path / "new.jsonl", [7.0, None, 1.0])
    yeasayer.Judge(result.folder).write(new_path, tmp_path / "out.jsonl", progress=False)
    assert pl.read_ndjson(tmp_path / "out.jsonl").select("verdict", "doubt").rows() == [
        (True, None),
        (None, "no-verdict"),
        (False, None),
    ]


@pytest.mark.parametrize(
    ("build_row", "options"),
    [
        (
            lambda word: {"runs": [{"verdict": "no"}, {"verdict": word}]},
            {"verdict_field": "runs[1].verdict"},
        ),
        (lambda word: {"judge": {"first": "no", "last": word}}, {"verdict_field": "judge.last"}),
        (lambda word: {"raw": json.dumps({"a": word, "b": "no"})}, {"verdict_field": "raw.a"}),
        (lambda word: {"reply": json.dumps({"verdict": "no", "a": word})}, {"verdict_field": "a"}),
        (lambda word: {"reply": f"Verdict: no\nReview: {word}"}, {"verdict_after": "Review:"}),
    ],
)
def test_table_verdict_is_read_at_named_position(build_row, options):
    labels = np.arange(12) % 2 == 0
    rows = [{"label": label, **build_row("yes" if label else "no")} for label in labels.tolist()]
    result = yeasayer.analyze(rows, progress=False, **options)
    assert result.table["text_verdict"].to_list() == labels.tolist()


@pytest.mark.parametrize(
    "source", [TABLE, TABLE.select("label", reply=pl.lit('{"answer": "yes"}'))]
)
def test_analyze_raises_when_no_reply_has_the_position(source):
    with expect_error(parameter="verdict_field"):
        yeasayer.analyze(source, verdict_field="verdict", progress=False)
