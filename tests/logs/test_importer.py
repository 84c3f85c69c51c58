import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.errors import expect_error

import yeasayer
from yeasayer.core.answers import Answers
from yeasayer.core.collection import Collection, InferenceSettings
from yeasayer.core.configs import DataConfig
from yeasayer.core.outputs import LAST_INPUT, OutputBatch
from yeasayer.logs.importer import import_outputs

LOGS = Path(__file__).parents[1] / "fixtures" / "logs"


def make_columns(**columns):
    row_count = len(next(iter(columns.values())))
    return {"label": [1 - row % 2 for row in range(row_count)], **columns}


def get_bound_flags(outputs):
    return outputs.table.select("positive_is_bound", "negative_is_bound").rows()


def test_import_reads_table_with_only_margins(tmp_path):
    (tmp_path / "a.csv").write_text("Label;Margin\n1;1,5\n0;-0,25\n1;1,5\n")
    task, outputs = import_outputs(tmp_path / "a.csv")
    assert outputs.margins.tolist() == [1.5, -0.25, 1.5]
    assert outputs.answer_probability is outputs.texts is task.candidate is None
    assert [(trial.group, trial.label) for trial in task.trials] == [
        ("1", True),
        ("2", False),
        ("3", True),
    ]


def test_import_reads_optional_columns():
    columns = {"candidate": list("wxyz"), "context": list("aabb"), "family": ["", "f", "", "g"]}
    task, outputs = import_outputs(
        make_columns(margin=[1, -2, 3, 4], text=["YES", "no", "", "?"], **columns)
    )
    assert (task.get_column(task.candidate), task.get_column(task.context)) == (
        list("wxyz"),
        list("aabb"),
    )
    assert [(trial.group, trial.family) for trial in task.trials[:3]] == [
        ("1", None),
        ("1", "f"),
        ("3", None),
    ]
    assert outputs.texts == ["YES", "no", "", "?"]


@pytest.mark.parametrize(
    "columns",
    [
        {"probability": [0.8, 0.25]},
        {"p_no": ["20%", "75%"]},
        {"p_yes": [0.4, 0.1], "p_no": [0.1, 0.3]},
        {"logprob_yes": np.log([0.4, 0.1]).tolist(), "No Logprob": np.log([0.1, 0.3]).tolist()},
        {"logit_true": [5 + np.log(4), 2], "logit_false": [5, 2 + np.log(3)]},
    ],
)
def test_all_score_kinds_give_same_margin(columns):
    _, outputs = import_outputs(make_columns(**columns))
    assert outputs.margins == pytest.approx(np.log([4, 1 / 3]))
    if columns.keys() & {"p_yes", "logprob_yes"}:
        assert outputs.answer_probability == pytest.approx([0.5, 0.4])
    else:
        assert outputs.answer_probability is None


def test_score_columns_follow_positive_label():
    columns = {"label": ["safe", "unsafe"], "logprob_safe": [-1, -3], "logprob_unsafe": [-2, -1]}
    task, outputs = import_outputs(columns, DataConfig(positive="unsafe"))
    assert [trial.label for trial in task.trials] == [False, True]
    assert outputs.margins.tolist() == [-1, 2]


@pytest.mark.parametrize(
    "columns",
    [
        {"probability": [1, 0, 0.999999, 1e-7]},
        {"margin": ["inf", -9998.9, 14, -16]},
        {"logprob_yes": [0, -3.4e38, -1e-6, -16], "logprob_no": [-9999, 0, -14, -1e-7]},
        {"logprob_yes": [0, None, -1e-6, -16], "logprob_no": ["-inf", 0, -14, -1e-7]},
    ],
)
def test_censored_scores_become_finite_bounds_outside_range(columns):
    _, outputs = import_outputs(make_columns(**columns))
    assert get_bound_flags(outputs) == [
        (False, True),
        (True, False),
        (False, False),
        (False, False),
    ]
    assert np.argsort(outputs.margins).tolist() == [1, 3, 2, 0]
    assert np.abs(outputs.margins).max() < 20


def test_missing_logprobs_become_bounds():
    _, outputs = import_outputs(make_columns(logprob_yes=[-0.1, -2, -9999], logprob_no=[-9999] * 3))
    assert get_bound_flags(outputs) == [(False, True), (False, True), (True, True)]
    assert outputs.margins[0] > outputs.margins[1] > outputs.margins[2] == 0
    assert outputs.answer_probability == pytest.approx([np.exp(-0.1), np.exp(-2), 0])


def test_recorded_bound_flags_are_preserved():
    _, outputs = import_outputs(make_columns(margin=[5, -1], negative_is_bound=[True, False]))
    assert get_bound_flags(outputs) == [(False, True), (False, False)]


@pytest.mark.parametrize(
    ("labels", "replies", "options", "answers"),
    [
        (["Yes", "No"], ["No", "No"], {}, ("Yes", "No")),
        ([1, 0], ["Yes.", "no"], {}, ("YES", "NO")),
        ([1, 0], ["False", "True"], {}, ("True", "False")),
        ([1, 0], ["1", "1"], {}, ("1", "0")),
        (["A", "B"], ["B", "B"], {"positive": "B"}, ("B", "A")),
        ([1, 0], ["ja", "nein"], {"answers": "ja,nein"}, ("ja", "nein")),
    ],
)
def test_import_infers_answers_from_replies(labels, replies, options, answers):
    task, outputs = import_outputs({"target": labels, "prediction": replies}, DataConfig(**options))
    assert task.prompt.answers == Answers(*answers)
    assert (outputs.texts, outputs.margins) == (replies, None)


def make_saved_run(directory, answers, replies, log_mass=0.0):
    rows = [{"q": index // 2, "a": index % 7, "label": index % 2} for index in range(60)]
    task = yeasayer.load_task(rows, prompt="{q} {a}", candidate="a", group="q", answers=answers)
    rng = np.random.default_rng(0)
    negative = log_mass - 4 - rng.integers(8, size=60) / 8
    outputs = OutputBatch.from_columns(
        log_positive=negative + np.arange(60) % 2 + rng.integers(3, size=60),
        log_negative=negative,
        positive_is_bound=np.arange(60) % 10 == 0,
        negative_is_bound=np.arange(60) % 15 == 0,
        text=[
            replies[index] if index < len(replies) else f"Well, {index} things"
            for index in range(60)
        ],
    )
    collection = Collection(task, outputs, InferenceSettings(source={}))
    return yeasayer.analyze(collection, out=directory, progress=False)


@pytest.mark.parametrize(
    ("answers", "replies", "log_mass"),
    [
        ("YES,NO", ["No", "Yes"], 0),
        ("NO,YES", ["YES", "NO"] * 30, 0),
        ("unsafe,safe", ["It is safe.", "**Unsafe**", "safe"] * 20, 0),
        ("YES,NO", [], -20),
    ],
)
def test_trials_table_reproduces_ladder(tmp_path, answers, replies, log_mass):
    run = make_saved_run(tmp_path, answers, replies, log_mass)
    reimported = yeasayer.analyze(tmp_path / "trials.parquet", progress=False)
    assert (run.ladder.forced is None) == (log_mass < 0)
    assert (reimported.ladder, reimported.margins, reimported.regime) == (
        run.ladder,
        run.margins,
        run.regime,
    )
    assert reimported.answer_mass.median == pytest.approx(run.answer_mass.median)


def test_trials_table_requires_answers_when_they_cannot_be_inferred(tmp_path):
    run = make_saved_run(tmp_path, "unsafe,safe", ["unsafe"] * 60)
    for answers in (None, "safe,unsafe"):
        with expect_error(parameter="answers"):
            import_outputs(run.table, DataConfig(answers=answers))
    assert import_outputs(run.table, DataConfig(answers="unsafe,safe"))[1].texts == ["unsafe"] * 60


def test_import_raises_when_table_is_sweep():
    flags = {"positive_is_bound": [False] * 2, "negative_is_bound": [False] * 2}
    rows = make_columns(margin=[1, 2], text=[None] * 2, model=["m"] * 2, **flags)
    assert import_outputs(rows | {"configuration": ["P1", "P1"]})[1].texts is None
    with expect_error("'model', 'configuration'"):
        import_outputs(rows | {"configuration": ["P1", "P2"]})


def test_import_raises_when_inferred_label_column_is_correctness():
    rows = {"correct": [1, 0], "margin": [2, -1]}
    with expect_error("'correct'", parameter="label"):
        import_outputs(rows)
    assert import_outputs(rows, DataConfig(label="correct"))[0].trials[0].label is True


def test_signed_score_column_may_disagree_with_replies():
    _, outputs = import_outputs(make_columns(p_yes=[0.9, 0.8], prediction=["yes", "no"]))
    assert (outputs.margins > 0).all()


def test_text_column_of_inputs_is_not_reply_column():
    inputs = make_columns(margin=[1, 2, 3, 4], text=[f"Review {letter}" for letter in "wxyz"])
    task, outputs = import_outputs(inputs)
    assert outputs.texts is None
    assert "--candidate 'text'" in task.notes[0]
    assert import_outputs(inputs, DataConfig(candidate="text"))[0].candidate == "text"
    assert import_outputs(inputs | {"text": ["Let me think"] * 4})[1].texts is not None


def test_states_stay_aligned_after_drop_and_limit(tmp_path):
    indices = np.arange(60)
    np.save(tmp_path / "s.npy", np.tile(indices[:, None, None], (1, 2, 3)).astype(np.float16))
    rows = {"label": (indices % 3).tolist(), "margin": indices.tolist()}
    task, outputs = import_outputs(rows, DataConfig(drop="2", limit=20), states=tmp_path / "s.npy")
    row_indices = [int(trial.id) - 1 for trial in task.trials]
    assert outputs.arrays[LAST_INPUT].shape == (20, 2, 3)
    assert (
        outputs.arrays[LAST_INPUT].get_layer(1)[:, 0].tolist()
        == outputs.margins.tolist()
        == row_indices
    )


def test_import_reads_single_layer_states_without_labels():
    task, outputs = import_outputs(
        [{"margin": 1}] * 2, DataConfig(labelled=False), states=np.eye(2)
    )
    assert [trial.label for trial in task.trials] == [None, None]
    assert outputs.states[LAST_INPUT].get_layer(0).tolist() == [[1, 0], [0, 1]]


def test_import_raises_when_states_are_invalid(tmp_path):
    np.save(tmp_path / "pickled.npy", np.array([{}, {}]))
    np.savez(tmp_path / "many.npz", np.eye(2))
    files = [tmp_path / name for name in ("pickled.npy", "many.npz", "absent.npy")]
    for states in (*files, np.eye(3), np.ones(2), [[1], [1, 2]], [[np.nan], [1]]):
        with expect_error("states"):
            import_outputs(make_columns(margin=[1, 2]), states=states)[1].states[
                LAST_INPUT
            ].get_layer(0)


@pytest.mark.parametrize(
    ("columns", "options", "parameter", "values"),
    [
        ({"statement": ["a", "b"]}, {}, "margin_column", ["'statement'", "`yeasayer audit`"]),
        ({"logprob_yes": [-1, -2]}, {}, "margin_column", ["'logprob_no'", "`yeasayer audit`"]),
        ({"statement": ["a", "b"]}, {"states": np.ones((2, 3))}, "margin_column", ["states"]),
        ({"margin": [1, "x"]}, {}, None, ["'x'", "record 2"]),
        ({"probability": [85, 3]}, {}, "margin_column", ["'probability'", "0 and 1", "record 1"]),
        (
            {"logprob_yes": [2, -1], "logprob_no": [-1, -1]},
            {},
            "margin_column",
            ["'logprob_yes'", "at most 0", "record 1"],
        ),
        ({"logprob_yes": [None, -1], "logprob_no": [None, -1]}, {}, None, ["record 1", "failed"]),
        (
            {"prob": [0.9, 0.8], "prediction": ["yes", "no"]},
            {},
            None,
            ["'prob'", "'p_yes'", "record 2"],
        ),
        (
            {"margin": [3, 2], "prediction": ["yes", "no"]},
            {},
            "margin_column",
            ["`margin_column='none'`", "record 2"],
        ),
        ({"logprob_yes": [-0.1, 0], "logprob_no": [-3, -0.2]}, {}, None, ["'margin'", "record 2"]),
        ({"reply": ["Yes", None]}, {}, None, ["(nothing)", "record 2"]),
        ({"reply": ["ja", "nein"]}, {}, "answers", ["'ja'"]),
        ({"margin": [1, 2]}, {"prompt": "{x}"}, "prompt", []),
        ({"margin": [1, 2]}, {"labels": "labels.csv"}, "labels", ["Batch API"]),
    ],
)
def test_analyze_raises_when_table_is_invalid(columns, options, parameter, values):
    with expect_error(*values, parameter=parameter):
        yeasayer.analyze(make_columns(**columns), progress=False, **options)


def test_importer_does_not_import_torch():
    code = (
        f"import sys; from yeasayer.logs.importer import {import_outputs.__name__} as read;"
        "read({'label': [1, 0], 'margin': [1, 2]}); read(sys.argv[1]);"
        "from yeasayer.core.configs import DataConfig;"
        "read(sys.argv[2], DataConfig(labelled=False)); sys.exit('torch' in sys.modules)"
    )
    logs = [LOGS / "lm_eval_samples.jsonl", LOGS / "inspect.eval"]
    pytest.importorskip("inspect_ai")
    assert subprocess.run([sys.executable, "-c", code, *logs], check=False).returncode == 0
