import re

import pytest
from support.errors import expect_error

from yeasayer import load_task


def make_rows(labels, column="label"):
    return [{"statement": f"Claim {index}.", column: label} for index, label in enumerate(labels)]


def load_labels(source, **options):
    return [trial.label for trial in load_task(source, **options).trials]


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ([True, False], {}),
        ([1.0, 0.0], {}),
        (["1,0", "0,0"], {}),
        ([1, -1], {}),
        ([" Yes", "NO "], {}),
        (["TRUE", "no"], {}),
        (["entailment", "not_entailment"], {}),
        (["B", "A"], {"positive": "b"}),
        (["A", "B"], {"answers": "A,B"}),
        (["(B)", "(A)"], {"answers": "B,A"}),
        (["Unsafe", "Safe"], {"answers": ("unsafe", "safe")}),
        ([1, 0], {"answers": "safe,unsafe"}),
        ([0, 1], {"positive": 0}),
        ([False, True], {"positive": False}),
        ([2, 1], {"positive": "2"}),
        (["no", "yes"], {"answers": "NO,YES", "positive": "no"}),
    ],
)
def test_load_task_maps_first_label_to_true(labels, options):
    assert load_labels(make_rows(labels), **options) == [True, False]


@pytest.mark.parametrize(
    ("labels", "options", "parameter", "values"),
    [
        (["A", "B"], {}, "positive", ["'A'", "'B'"]),
        ([1, 2], {}, "positive", ["'1'", "'2'"]),
        (["safe", "unsafe"], {}, "answers", ["'safe'", "'unsafe'"]),
        (["yes", "no"], {"answers": "NO,YES"}, "positive", ["'NO'", "'YES'"]),
        (
            ["safe", "unsafe"],
            {"answers": "safe,unsafe", "positive": "unsafe"},
            "positive",
            ["unsafe,safe"],
        ),
        (["A", "B"], {"positive": "C"}, "positive", ["'C'"]),
        (
            ["True", "False", "Unknown"],
            {},
            "drop",
            ["row 3", "`drop='Unknown'`", "`merge='Unknown=TO'`"],
        ),
        ([1, 0, -1], {}, "merge", ["'-1'", "row 3"]),
        ([1, 0, 2], {"positive": 1}, "merge", [" 3 ", "'2'"]),
        (range(20), {}, "label", [" 20 "]),
        ([1, 0], {"drop": "2"}, "drop", ["'2'"]),
        ([1, 0, 2], {"merge": "2"}, "merge", ["FROM=TO", "got '2'"]),
        ([1, 0, 2], {"merge": "2=0", "drop": "2"}, "drop", ["`merge`", "'2'"]),
        ([1, 0, None], {}, "drop", ["row 3", "`drop=''`"]),
        ([1, "yes"], {}, "label", ["2 trials", "true"]),
        ([1, 0], {"drop": "0"}, "label", ["1 trials", "true"]),
        ([1, 0], {"drop": "0,1"}, None, ["0 trials"]),
        ([1, 0], {"label": "lable"}, "label", ["'lable'", "'label'?"]),
        ([1, 0], {"group": "label"}, "group", ["'label'"]),
        ([1, 0], {"candidate": "label"}, "candidate", ["'label'"]),
        ([1, 0], {"difficulty": ["label"]}, "difficulty", ["'label'"]),
        ([1, 0], {"prompt": "{statement} {Label}"}, "label", ["'label'", "prompt"]),
        ([1, 0], {"system": "It is {label}."}, "label", ["'label'", "prompt"]),
    ],
)
def test_load_task_raises_when_labels_are_invalid(labels, options, parameter, values):
    with expect_error(*values, parameter=parameter):
        load_task(make_rows(labels), **options)


def test_extra_label_is_dropped_or_merged():
    rows = make_rows(["True", "Unknown", "False", ""])
    dropped = load_task(rows, drop=["unknown", ""])
    assert [(trial.id, trial.label) for trial in dropped.trials] == [("1", True), ("3", False)]
    assert "2 of 4" in dropped.notes[0]
    for merge in ("Unknown=False", ["Unknown=False"], {"Unknown": False}):
        assert load_labels(rows, merge=merge, drop="") == [True, False, False]


@pytest.mark.parametrize("column", ["LABEL", "Gold Label", "answer", "Target"])
def test_label_column_is_found_by_standard_name(column):
    assert load_labels(make_rows([1, 0], column)) == [True, False]


def test_load_task_raises_when_label_column_is_ambiguous():
    rows = [row | {"correct": 1 - row["target"]} for row in make_rows([1, 0], "target")]
    with expect_error("'target', 'correct'", parameter="label"):
        load_task(rows)
    assert load_labels(rows, label="correct") == [False, True]


def test_answer_column_in_prompt_is_not_label_column():
    rows = [{"question": "2+2?", "answer": answer, "correct": answer == "4"} for answer in "45"]
    assert load_labels(rows, prompt="{question} {answer}") == [True, False]


def test_labels_are_optional_when_labelled_is_false():
    assert load_labels(make_rows([1, None, 1]), labelled=False) == [True, None, True]
    assert load_labels(make_rows(["x", "y", "z"], "class"), labelled=False) == [None] * 3
    with expect_error("'gold'", parameter="label"):
        load_task(make_rows([1, 0]), labelled=False, label="gold")


@pytest.mark.parametrize(
    "labels",
    [
        [[1, 1, 0], [0, 0, 0], [0, 1, 0]],
        [[True, False], [False, True]],
        ["['a', 'b']", "['b', 'b']"],
        ["yes|no", "no|no", "yes"],
    ],
)
def test_list_labels_raise_without_advice_to_relabel(labels):
    with expect_error("'label'", "row 1", "DataFrame.explode") as error:
        load_task(make_rows(labels))
    assert not error.value.parameters


@pytest.mark.parametrize("labels", [["yes", "no", "yes!"], [0, 1, 2, 3], ["low", "mid", "high"]])
def test_advice_never_chooses_merge_target(labels):
    with expect_error(parameter="merge") as error:
        load_task(make_rows(labels))
    assert re.findall(r"`merge='?[^=`]*=(\w+)", str(error.value)) == ["TO"]
