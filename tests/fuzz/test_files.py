"""Fuzz the loaders of tables, logs, hidden states and threshold.json."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.errors import expect_error
from support.fuzzing import (
    allow_input_error,
    encode_json_lines,
    encode_text,
    fuzz_settings,
    generate_replacements,
    mutate_json,
    splice_randomly,
    texts,
)

import yeasayer
from yeasayer import load_task
from yeasayer.core.configs import DataConfig
from yeasayer.logs.importer import import_outputs
from yeasayer.logs.lm_eval import LM_EVAL_SAMPLE_KEYS
from yeasayer.logs.states import read_states
from yeasayer.repairs.rule_io import read_threshold
from yeasayer.tables.read import read_table
from yeasayer.tables.write import write_table
from yeasayer.tasks.exported import build_export_table

FIXTURES = Path(__file__).parents[1] / "fixtures"
LOGLIKELIHOOD_SAMPLES = [
    *map(json.loads, (FIXTURES / "logs/lm_eval_samples.jsonl").read_text().splitlines()[:2])
]
GENERATION_SAMPLES = [
    {
        "doc_id": index,
        "doc": {"q": index},
        "target": word,
        "arguments": [[f"Q{index}", {}]],
        "resps": [[word]],
    }
    for index, word in enumerate(["yes", "no"])
]
TOP_LOGPROBS = [{"token": "Yes", "logprob": -0.2}, {"token": "No", "logprob": -2.0}]
FIRST_TOKEN_LOGPROBS = [{**TOP_LOGPROBS[0], "top_logprobs": TOP_LOGPROBS}]
LEGACY_LOGPROBS = {"tokens": ["No"], "top_logprobs": [{"No": -0.1, "Yes": -3.0}]}
BODIES = [
    {"choices": [{"message": {"content": "Yes"}, "logprobs": {"content": FIRST_TOKEN_LOGPROBS}}]},
    {"choices": [{"text": "No", "logprobs": LEGACY_LOGPROBS}]},
    {
        "output": [
            {"type": "message", "content": [{"text": "Yes", "logprobs": FIRST_TOKEN_LOGPROBS}]}
        ]
    },
]
BATCH = [
    {"custom_id": str(index), "response": {"status_code": 200, "body": body}, "error": None}
    for index, body in enumerate(BODIES)
]
LABELS = [{"custom_id": index, "label": index % 2} for index in range(3)]
ROWS = [
    {
        "id": index,
        "claim": f'It is, "{index}"',
        "passage": f"p{index // 2}",
        "label": index % 2,
        "meta": {"a": [index]},
    }
    for index in range(3)
]
EXPORTED_ROWS = build_export_table(load_task(ROWS)).to_dicts()[:2]
SCORES = [
    [
        {"label": index, "group": index, "candidate": f"c{index}", **row}
        for index, row in enumerate(pair)
    ]
    for pair in (
        ({"margin": -1.5, "reply": "no"}, {"margin": 2, "reply": "yes"}),
        ({"p_yes": 0.1, "p_no": 0.8}, {"p_yes": 1, "p_no": 0}),
        ({"logprob_yes": -3, "logprob_no": -0.1}, {"logprob_yes": -0.1, "logprob_no": None}),
        ({"logit_yes": 1, "logit_no": 3}, {"logit_yes": 5, "logit_no": -1}),
        ({"text": "No."}, {"text": "Yes."}),
    )
]
SCORES.append(
    pl.read_parquet(FIXTURES / "format-1/trials.parquet")
    .unique("label", keep="first", maintain_order=True)
    .to_dicts()
)
MODEL_RULE = json.loads((FIXTURES / "format-1/threshold.json").read_text())
IMPORTED_RULE = read_threshold(FIXTURES / "format-1/threshold.json").model_copy(
    update={"model": None, "prompt": None}
)
IMPORTED_RULE = IMPORTED_RULE.model_dump(mode="json") | {
    "fingerprint": IMPORTED_RULE.compute_fingerprint()
}


@pytest.fixture(name="directory", scope="module")
def make_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed")


def mutate_any(*valid):
    return st.sampled_from(valid).flatmap(mutate_json)


def format_delimited(rows, separator):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    return text.getvalue()


def to_cell_rows(records):
    return [[*records[0]], *([*map(str, record.values())] for record in records)]


@st.composite
def corrupt_delimited_table(draw):
    rows, separator = (
        to_cell_rows(draw(st.sampled_from([ROWS, EXPORTED_ROWS, *SCORES]))),
        draw(st.sampled_from(",;\t|")),
    )
    if draw(st.booleans()):
        return draw(splice_randomly(format_delimited(rows, separator)))
    for _ in range(draw(st.integers(1, 3))):
        row = draw(st.sampled_from(rows))
        row[draw(st.integers(0, len(row) - 1))] = draw(texts)
    return format_delimited(rows, separator)


def check_import(path, states=None, labels=None, **options):
    with allow_input_error():
        task, outputs = import_outputs(path, DataConfig(**options), states=states, labels=labels)
        assert len(outputs.table) == len(task.trials)
        assert outputs.margins is None or np.isfinite(outputs.margins).all()


def check_table(path):
    with allow_input_error():
        task = load_task(path)
        for trial in task.trials:
            task.prompt.render(trial.fields).encode()
        write_table(build_export_table(task), path.with_name("written.csv"))
    check_import(path)


@fuzz_settings
@given(corrupt_delimited_table().map(encode_text) | texts.map(encode_text) | st.binary())
def test_loaders_handle_fuzzed_delimited_tables(directory, content):
    (path := directory / "table.csv").write_bytes(content)
    check_table(path)


@pytest.mark.parametrize(
    "unit",
    ['"', '",', "'a,", "a.", "\\,", "1;,|\t", "http://a", "\r", "a@", "a a", "a." * 20 + " "],
)
def test_loaders_finish_on_repetitive_delimited_table(directory, unit):
    (path := directory / "table.csv").write_text("claim,label\n" + unit * (100_000 // len(unit)))
    check_table(path)


@fuzz_settings
@given(
    mutate_any(ROWS, EXPORTED_ROWS, *SCORES).map(encode_json_lines)
    | mutate_any(
        {"test": ROWS},
        dict(zip("abc", ROWS, strict=True)),
        {"claim": ["a", "b"], "label": [0, 1]},
        {"claim": {"0": "a", "1": "b"}, "label": {"0": 0, "1": 1}},
    ).map(lambda value: encode_json_lines([value]))
    | splice_randomly(json.dumps(ROWS)).map(encode_text)
)
def test_loaders_handle_fuzzed_json_tables(directory, content):
    (path := directory / "table.json").write_bytes(content)
    check_table(path)


@fuzz_settings
@given(mutate_json(json.loads(EXPORTED_ROWS[0]["yeasayer_task"])))
def test_load_task_handles_fuzzed_task_column(directory, task_spec):
    rows = [row | {"yeasayer_task": json.dumps(task_spec)} for row in EXPORTED_ROWS]
    (path := directory / "table.json").write_bytes(encode_json_lines(rows))
    check_table(path)


@fuzz_settings
@given(mutate_any(LOGLIKELIHOOD_SAMPLES, GENERATION_SAMPLES))
def test_import_handles_fuzzed_lm_eval_logs(directory, records):
    (path := directory / "samples.jsonl").write_bytes(encode_json_lines(records))
    check_import(path)


@fuzz_settings
@given(
    st.tuples(mutate_json(BATCH), st.just(LABELS)) | st.tuples(st.just(BATCH), mutate_json(LABELS))
)
def test_import_handles_fuzzed_batch_output(directory, files):
    paths = directory / "output.jsonl", directory / "labels.jsonl"
    for path, records in zip(paths, files, strict=True):
        path.write_bytes(encode_json_lines(records))
    check_import(paths[0], labels=paths[1])


@fuzz_settings
@given(st.data())
def test_read_states_handles_fuzzed_files(directory, data):
    np.save(path := directory / "states.npy", np.ones((2, 1, 3), dtype=np.float32))
    path.write_bytes(data.draw(splice_randomly(path.read_bytes(), texts.map(encode_text))))
    with allow_input_error():
        assert np.isfinite(read_states(path, 2, np.arange(2)).get_layer(0)).all()


def check_threshold(path):
    with allow_input_error():
        rule_file = read_threshold(path)
        if rule_file.model is None:
            assert 0 <= yeasayer.Judge(path)(0.5).probability <= 1
        else:
            rule_file.to_prompt().render(dict.fromkeys(rule_file.to_prompt().columns, "x"))


@fuzz_settings
@given(
    mutate_any(MODEL_RULE, IMPORTED_RULE).map(json.dumps)
    | splice_randomly(json.dumps(IMPORTED_RULE))
)
def test_read_threshold_handles_fuzzed_files(directory, text):
    (path := directory / "threshold.json").write_bytes(encode_text(text))
    check_threshold(path)


@fuzz_settings
@given(st.sampled_from(["parquet", "xlsx"]), st.data())
def test_read_table_handles_corrupt_binary_tables(directory, suffix, data):
    frame, path = pl.DataFrame(ROWS).drop("meta"), directory / f"table.{suffix}"
    frame.write_parquet(path) if suffix == "parquet" else frame.write_excel(path)
    content = bytearray(path.read_bytes())
    rng = data.draw(st.randoms(use_true_random=True))
    content[rng.randrange(len(content))] = rng.randrange(256)
    path.write_bytes(content)
    with allow_input_error():
        read_table(path)


def test_seed_inputs_load_before_mutation(directory):
    path = directory / "valid.jsonl"
    for records in (LOGLIKELIHOOD_SAMPLES, GENERATION_SAMPLES, *SCORES, BATCH):
        path.write_bytes(encode_json_lines(records))
        task, _ = import_outputs(path, labels=LABELS if records is BATCH else None)
        assert len(task.trials) == len(records)
    assert len(load_task(EXPORTED_ROWS).trials) == len(EXPORTED_ROWS)
    path.write_text(json.dumps(IMPORTED_RULE))
    assert yeasayer.Judge(path)(100).verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    ("valid", "check"),
    [
        (
            [
                {key: row[key] for key in (*sorted(LM_EVAL_SAMPLE_KEYS), "target", "acc")}
                for row in LOGLIKELIHOOD_SAMPLES
            ],
            check_import,
        ),
        (GENERATION_SAMPLES, check_import),
        (BATCH, lambda path: check_import(path, labels=LABELS)),
        *((records, check_import) for records in SCORES[:-1]),
        ([{**IMPORTED_RULE, "repairs": {}}], check_threshold),
    ],
)
def test_loaders_handle_every_single_replacement(directory, valid, check):
    for records in generate_replacements(valid):
        (path := directory / "replaced.jsonl").write_bytes(encode_json_lines(records))
        check(path)


@pytest.mark.parametrize("name", ["^a$", "^($"])
def test_load_task_rejects_column_named_like_regex(directory, name):
    (path := directory / "pattern.csv").write_text(f"claim,label,{name}\na,1,x\nb,0,y")
    for source in (path, [row | {name: "x"} for row in ROWS], pl.read_csv(path)):
        with expect_error(repr(name)):
            load_task(source)


@pytest.mark.parametrize("name", ["*", "^a", "", "\x00", "index", "{a}"])
def test_load_task_accepts_special_column_names(directory, name):
    rows = [row | {name: f"g{row['id'] // 2}"} for row in ROWS]
    write_table(build_export_table(load_task(rows)), path := directory / "odd.csv")
    assert len(load_task(path).trials) == len(rows)
    with allow_input_error():
        assert len({trial.group for trial in load_task(rows, group=name).trials}) == 2
    for role in ("candidate", "context", "family", "difficulty", "label"):
        with allow_input_error():
            build_export_table(load_task(rows, **{role: name}))
        check_import([row | {"margin": 1} for row in rows], **{role: name})
