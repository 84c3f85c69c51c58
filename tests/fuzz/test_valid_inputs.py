"""Generated valid inputs must load with their values, so that rejecting everything fails."""

import csv
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from support.flow_corpus import make_structure_records, write_corpus
from support.fuzzing import encode_json_lines, fuzz_settings

from yeasayer import Judge, load_task, save_trials
from yeasayer.commands.sweep.grid import load_grid
from yeasayer.commands.sweep.grid_file import GridFile
from yeasayer.core.answers import Answers
from yeasayer.logs.importer import import_outputs
from yeasayer.logs.states import read_states
from yeasayer.repairs.rule_io import read_threshold

FIXTURES = Path(__file__).parents[1] / "fixtures"
WORDS = st.text("bcdfgklmpéж", min_size=3, max_size=8)
SEPARATORS = st.sampled_from([" ", ", ", "; ", "\t", " | ", "\n", ' "', "'", "\\", " {a} ", "😀"])
PHRASES = st.tuples(WORDS, SEPARATORS, WORDS).map("".join)
# The first two labels differ, because a task needs both classes.
LABELS = st.lists(st.booleans(), max_size=4).map(lambda labels: [True, False, *labels])
LOGPROBS = st.floats(-12, -0.75)


@pytest.fixture(name="directory", scope="module")
def make_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("valid")


@st.composite
def draw_claim_rows(draw):
    return [
        {"claim": f"Claim {index} is {draw(PHRASES)}", "label": int(label)}
        for index, label in enumerate(draw(LABELS))
    ]


@st.composite
def draw_scored_trials(draw):
    """Return a (label, positive logprob, negative logprob) tuple for each trial."""
    return [(label, draw(LOGPROBS), draw(LOGPROBS)) for label in draw(LABELS)]


def write_rows(directory, rows, file_format):
    path = directory / f"table.{'csv' if len(file_format) == 1 else file_format}"
    if file_format == "json":
        path.write_text(json.dumps(rows))
    elif file_format == "jsonl":
        path.write_bytes(encode_json_lines(rows))
    elif file_format == "parquet":
        pl.DataFrame(rows).write_parquet(path)
    elif file_format == "xlsx":
        pl.DataFrame(rows).write_excel(path)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=file_format)
            writer.writeheader()
            writer.writerows(rows)
    return path


def render_prompts(task):
    return [task.prompt.render(trial.fields) for trial in task.trials]


def assert_imports(path, scored_trials, **options):
    task, outputs = import_outputs(path, **options)
    assert [trial.label for trial in task.trials] == [label for label, *_ in scored_trials]
    expected = [positive - negative for _, positive, negative in scored_trials]
    np.testing.assert_allclose(outputs.margins, expected, atol=1e-5)


@pytest.mark.parametrize("file_format", [*",;\t|", "json", "jsonl", "parquet", "xlsx"])
@fuzz_settings
@given(rows=draw_claim_rows())
def test_load_task_returns_cells_of_valid_table(directory, file_format, rows):
    task = load_task(write_rows(directory, rows, file_format))
    assert [{"claim": t.fields["claim"], "label": t.label} for t in task.trials] == rows


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@fuzz_settings
@given(rows=draw_claim_rows(), question=WORDS)
def test_load_task_restores_prompts_of_exported_trials(directory, suffix, rows, question):
    path = directory / f"exported.{suffix}"
    path.unlink(missing_ok=True)
    save_trials(load_task(rows, prompt=f"{{claim}} {question}? YES or NO."), path)
    task = load_task(path)
    assert render_prompts(task) == [f"{row['claim']} {question}? YES or NO." for row in rows]
    assert [trial.label for trial in task.trials] == [row["label"] for row in rows]


@pytest.mark.parametrize(
    "build_columns",
    [
        lambda positive, negative: {"margin": positive - negative},
        lambda positive, negative: {"logprob_yes": positive, "logprob_no": negative},
        lambda positive, negative: {"logit_yes": positive + 9, "logit_no": negative + 9},
        lambda positive, negative: {"p_yes": np.exp(positive), "p_no": np.exp(negative)},
    ],
    ids=["margin", "logprob", "logit", "probability"],
)
@fuzz_settings
@given(scored_trials=draw_scored_trials(), file_format=st.sampled_from([",", "jsonl"]))
def test_import_returns_margins_of_valid_scores(
    directory, build_columns, scored_trials, file_format
):
    rows = [{"label": label, **build_columns(*logprobs)} for label, *logprobs in scored_trials]
    assert_imports(write_rows(directory, rows, file_format), scored_trials)


@fuzz_settings
@given(draw_scored_trials())
def test_import_returns_margins_of_valid_lm_eval_log(directory, scored_trials):
    records = [
        {
            "doc_id": index,
            "doc": {"question": f"Q{index}"},
            "target": int(label),
            "arguments": [[f"Q{index}", " no"], [f"Q{index}", " yes"]],
            "resps": [[[negative, False]], [[positive, False]]],
        }
        for index, (label, positive, negative) in enumerate(scored_trials)
    ]
    assert_imports(write_rows(directory, records, "jsonl"), scored_trials)


@fuzz_settings
@given(draw_scored_trials())
def test_import_joins_valid_batch_output_with_labels(directory, scored_trials):
    records, labels = [], []
    for index, (label, positive, negative) in enumerate(scored_trials):
        top = [{"token": "Yes", "logprob": positive}, {"token": "No", "logprob": negative}]
        top.sort(key=lambda entry: -entry["logprob"])
        logprobs = {"content": [{**top[0], "top_logprobs": top}]}
        body = {"choices": [{"message": {"content": top[0]["token"]}, "logprobs": logprobs}]}
        records.append({"custom_id": str(index), "response": {"status_code": 200, "body": body}})
        labels.append({"custom_id": str(index), "label": label})
    assert_imports(write_rows(directory, records, "jsonl"), scored_trials, labels=labels)


@fuzz_settings
@given(
    arrays(
        st.sampled_from([np.float16, np.float32, np.float64]),
        array_shapes(min_dims=3, max_dims=3),
        elements=st.floats(-1000, 1000, width=16),
    )
)
def test_read_states_returns_selected_rows_of_valid_file(directory, states):
    np.save(path := directory / "states.npy", states)
    rows = np.arange(len(states))[::-2]
    loaded = read_states(path, len(states), rows)
    for index in range(states.shape[1]):
        np.testing.assert_array_equal(loaded.get_layer(index), states[rows, index])


@fuzz_settings
@given(st.floats(-20, 20), st.floats(0.01, 5))
def test_judge_applies_threshold_of_valid_rule_file(directory, threshold, distance):
    rule_file = read_threshold(FIXTURES / "format-1/threshold.json").model_copy(
        update={"model": None, "prompt": None, "threshold": threshold}
    )
    fields = rule_file.model_dump(mode="json") | {"fingerprint": rule_file.compute_fingerprint()}
    (path := directory / "threshold.json").write_text(json.dumps(fields))
    assert read_threshold(path).threshold == threshold
    judge = Judge(path)
    assert [judge(threshold + sign * distance).verdict for sign in (1, -1)] == [True, False]


@fuzz_settings
@given(draw_claim_rows(), WORDS, WORDS)
def test_prompt_renders_fields_of_valid_template(rows, prefix, suffix):
    task = load_task(rows, prompt=f"{prefix} {{claim}} {suffix}: YES or NO?", system=prefix)
    assert render_prompts(task) == [f"{prefix} {row['claim']} {suffix}: YES or NO?" for row in rows]
    assert task.prompt.render_system(task.trials[0].fields) == prefix


@fuzz_settings
@given(WORDS, WORDS, st.sampled_from(["{}", "{}.", " **{}**", "Answer: {}"]))
def test_answers_parse_valid_pair_and_replies(first_suffix, second_suffix, reply_template):
    pair = (f"R{first_suffix}", f"W{second_suffix}")
    answers = Answers.from_pair(",".join(pair))
    assert [answers.parse(reply_template.format(answer)) for answer in pair] == [True, False]


@fuzz_settings
@given(draw_claim_rows(), st.lists(WORDS, min_size=2, max_size=3, unique=True))
def test_load_grid_returns_prompts_of_valid_file(directory, rows, prefixes):
    phrasings = [f"{prefix}: {{claim}}? {{answer.instruction}}" for prefix in prefixes]
    path = directory / "grid.toml"
    path.write_text(f'phrasings = {json.dumps(phrasings)}\nvocabularies = [["GOOD", "BAD"]]')
    task, grid = load_grid(rows, GridFile.from_toml(path))
    prompts = [configuration.prompt.render(task.trials[0].fields) for configuration in grid]
    for prefix in prefixes:
        start = f"{prefix}: {rows[0]['claim']}?"
        assert any(prompt.startswith(start) and "GOOD" in prompt for prompt in prompts)


@fuzz_settings
@given(st.lists(WORDS, min_size=2, max_size=2, unique=True))
def test_load_task_returns_conclusion_of_valid_corpus(directory, nouns):
    premise, conclusion = f"The {nouns[0]} is hot.", f"The {nouns[1]} is raised."
    steps = [f"If the {nouns[0]} is hot, then the {nouns[1]} is raised.", premise, conclusion]
    corpus = {
        "modus_ponens": make_structure_records(["A→B", "A", "B (from [1] and [2])"], topic=steps)
    }
    task = load_task("reasoning-flow", corpus=write_corpus(directory, corpus))
    claims = list(zip(task.get_claims(), (trial.label for trial in task.trials), strict=True))
    assert [claim for claim, label in claims if label] == [conclusion]
    assert any(not label for _, label in claims)
    assert all(premise in prompt for prompt in render_prompts(task))
