import json
from collections import defaultdict

import pytest
from support.errors import expect_error

from yeasayer.commands.qa.analysis.grading import find_answer_span, grade_reply
from yeasayer.commands.qa.config import QaConfig
from yeasayer.commands.qa.questions import load_questions
from yeasayer.core.configs import DataConfig


def test_built_in_questions_are_distinct_gradable_and_grouped_by_subject():
    task, kinds_by_group = load_questions("questions"), defaultdict(set)
    assert len(set(task.get_column("question"))) == len(task.trials) > 500
    for trial in task.trials:
        question, aliases = trial.fields["question"], trial.fields["aliases"].split("\n")
        kinds_by_group[trial.group].add(trial.fields["kind"])
        for reply in aliases:
            answer = reply[slice(*find_answer_span(question, reply))]
            assert grade_reply(question, reply, answer, aliases) == (True, True)
    assert kinds_by_group["carbon"] == {"element_symbol", "atomic_number"}
    assert {"difference", "product", "remainder"} in kinds_by_group.values()
    assert 95 < len(load_questions("questions", data_config=DataConfig(limit=100)).trials) <= 100


def test_load_questions_parses_every_alias_format(tmp_path):
    cells = [["a, b", "c"], "a, b | c", "['a, b', 'c']", '["a, b", "c"]']
    path = tmp_path / "open.jsonl"
    rows = [
        {"Question": f"Q{index % 3}?", "answer": cell, "wrong": ["d"]}
        for index, cell in enumerate(cells)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    task = load_questions(path)
    assert task.get_column("aliases") == ["a, b\nc"] * 4
    assert [trial.group for trial in task.trials] == ["1", "2", "3", "1"]
    assert load_questions(path, QaConfig(answer="wrong")).get_column("aliases") == ["d"] * 4


@pytest.mark.parametrize(
    ("source", "options", "parameter", "expected_values"),
    [
        ([{"q": "Who?", "answer": "Me"}], {}, "question", ["'q'"]),
        ([{"question": "Who?", "gold": "Me"}], {}, "answer", ["'gold'"]),
        (
            [{"question": "Who?", "answer": "Me"}, {"question": "Why?", "answer": []}],
            {},
            None,
            ["2 of"],
        ),
        ("questions", {"group": "topic"}, "group", ["built-in"]),
        ("facts", {}, None, ["'facts'", "'questions'"]),
    ],
)
def test_load_questions_rejects_invalid_input(source, options, parameter, expected_values):
    with expect_error(*expected_values, parameter=parameter):
        load_questions(source, data_config=DataConfig(**options))
