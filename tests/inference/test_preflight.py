"""The preflight, and collections whose verdict is not the first token."""

from dataclasses import replace

import pytest
from support.errors import expect_error
from support.scripted_model import make_scripted_model
from support.tiny_models import CHAT_TEMPLATE

from yeasayer import Prompt, Task, Trial
from yeasayer.backends.huggingface.backend import HuggingFaceBackend
from yeasayer.backends.huggingface.checkpoint import LoadedCheckpoint
from yeasayer.core.collection import REASONING_SKIPPED, ZERO_SHOT
from yeasayer.core.configs import InferenceConfig
from yeasayer.core.outputs import RequestOutput
from yeasayer.core.replies.position import VerdictPosition
from yeasayer.inference.collection import collect_outputs
from yeasayer.storage.run_context import RunContext

FIELD = VerdictPosition(field="verdict")
JSON_SCRIPT = ["\n", '{"why": "', "It holds.", '", "verdict', '":', ' "', ("yes", "no"), '"}']
TRIAL_COUNT = 12


class RecordingBackend(HuggingFaceBackend):
    """Records its requests. Those whose text holds one of `missing_texts` get no verdict."""

    def __init__(self, script, missing_texts=(), **options):
        super().__init__(LoadedCheckpoint(*make_scripted_model(script, **options)))
        self.requests, self.missing_texts = [], missing_texts

    def run_requests(self, prepared_requests):
        self.requests += [prepared.request for prepared in prepared_requests]
        missing_output = RequestOutput(text="Hm", text_cut=True, verdict_missing=True)
        for batch in super().run_requests(prepared_requests):
            yield [
                (prepared, missing_output if self._is_missing(prepared.request) else output)
                for prepared, output in batch
            ]

    def _is_missing(self, request):
        return request.verdict_position and any(text in request.text for text in self.missing_texts)


def collect(backend, position=None, context=None, runs_preflight=True, **options):
    trials = tuple(
        Trial(f"t{index}", f"g{index}", index % 2 == 0, {"claim": f"Claim {index}."})
        for index in range(TRIAL_COUNT)
    )
    task = Task("claims", trials, Prompt("{claim} YES or NO?", verdict_position=position))
    config = InferenceConfig(**{"controls": False, "repairs": "margins"} | options)
    context = context or RunContext()
    return collect_outputs(backend, task, config, context, runs_preflight=runs_preflight)


@pytest.mark.parametrize("script", [["\n", ("Yes", "No")], ["\n", "The statement", " is true"]])
def test_first_token_judge_gets_no_additional_request(script):
    backends = [RecordingBackend(script) for _ in range(2)]
    actual, expected = collect(backends[0]), collect(backends[1], runs_preflight=False)
    assert sorted(backends[0].requests, key=repr) == sorted(backends[1].requests, key=repr)
    assert actual.outputs.keys == expected.outputs.keys
    assert actual.outputs.margins == pytest.approx(expected.outputs.margins, abs=1e-4)
    assert (actual.task, actual.setup) == (expected.task, expected.setup)


@pytest.mark.parametrize("position", [None, FIELD])
def test_json_judge_is_collected_with_and_without_reasoning(position):
    backend, context = RecordingBackend(JSON_SCRIPT), RunContext()
    collection = collect(backend, position, context, repairs="all")
    assert collection.task.prompt.verdict_position == FIELD
    assert collection.setup.verdict_budget == 32
    assert "'verdict'" in collection.setup.preflight
    assert collection.outputs.answer_probability.min() > 0.9
    assert collection.outputs.table["verdict_tokens"].to_list() == [5] * TRIAL_COUNT
    skipped_outputs = collection.variants[REASONING_SKIPPED]
    assert skipped_outputs.table["verdict_tokens"].to_list() == [1] * TRIAL_COUNT
    assert {*collection.setup.repairs.skipped} == {"examples", "leave-one-out"}
    backend.requests.clear()
    collect(backend, position, context, repairs="all")
    assert backend.requests == []


@pytest.mark.parametrize(
    ("script", "template", "expected", "has_reasoning"),
    [
        (["\n", "\t", ("Yes", "No")], CHAT_TEMPLATE, VerdictPosition(), False),
        (
            ["\n", "<think>", "Hm", "</think>", ("Yes", "No")],
            CHAT_TEMPLATE,
            VerdictPosition(),
            True,
        ),
        (
            ["<think>", "No", ", wait", "</think>", ("yes", "no")],
            CHAT_TEMPLATE + "<think>",
            VerdictPosition(starts_in_thinking=True),
            True,
        ),
        (
            ["\n", "Hm.", "\nVerdict:", (" Yes", " No")],
            CHAT_TEMPLATE,
            VerdictPosition(marker="Verdict:"),
            True,
        ),
    ],
)
def test_position_needs_no_option(script, template, expected, has_reasoning):
    collection = collect(RecordingBackend(script, template=template))
    assert collection.task.prompt.verdict_position == expected
    assert collection.outputs.answer_probability.min() > 0.9
    assert (REASONING_SKIPPED in collection.variants) == has_reasoning


def test_reason_compares_with_a_closed_thinking_block():
    script = ["<think>", "Hm", "</think>", "\n", ("Yes", "No")]
    collection = collect(RecordingBackend(script, template=CHAT_TEMPLATE + "<think>"), reason=True)
    assert collection.outputs.table["reasoning"].to_list() == ["Hm"] * TRIAL_COUNT
    assert collection.variants[ZERO_SHOT].answer_probability.min() > 0.9


@pytest.mark.parametrize("position", [None, FIELD])
def test_json_booleans_replace_yes_and_no(position):
    backend = RecordingBackend([*JSON_SCRIPT[:5], (" true", " false"), "}"])
    collection = collect(backend, position)
    answers = collection.task.prompt.answers
    assert (answers.positive, answers.negative) == ("true", "false")
    assert collection.outputs.answer_probability.min() > 0.9


def test_given_budget_is_kept():
    assert collect(RecordingBackend(JSON_SCRIPT), FIELD, max_new_tokens=9).setup.verdict_budget == 9


def test_missing_verdicts_are_counted_and_left_out():
    backend = RecordingBackend(JSON_SCRIPT, missing_texts=["Claim 3.", "Claim 4.", "N/A"])
    collection = collect(backend, FIELD, repairs="default")
    assert collection.setup.missing_verdicts == 2
    assert len(collection.outputs.margins) == len(collection.task.trials) == TRIAL_COUNT - 2
    assert "2 of 12" in collection.task.notes[0]
    assert "'t3', 't4'" in collection.task.notes[0]
    assert "content-free" not in collection.variants
    assert "1 of its 3" in collection.setup.repairs.skipped["content-free"]


def test_run_fails_if_most_verdicts_are_missing():
    backend = RecordingBackend(JSON_SCRIPT, [f"Claim {index}." for index in range(7)])
    with expect_error("7 of 12", "max_new_tokens"):
        collect(backend, FIELD)


@pytest.mark.parametrize(
    ("position", "options", "expected"),
    [
        (replace(FIELD, field="label"), {}, ("'label'", "verdict_field")),
        (replace(FIELD, field="why"), {}, ("'It holds.'", "`answers`")),
        (FIELD, {"max_new_tokens": 3}, ("'verdict'", "max_new_tokens")),
        (FIELD, {"max_new_tokens": 0}, ("max_new_tokens",)),
        (FIELD, {"shots": 2}, ("`shots`",)),
        (FIELD, {"reason": True}, ("`reason`",)),
    ],
)
def test_unusable_position_is_refused_before_the_run(position, options, expected):
    backend = RecordingBackend(JSON_SCRIPT)
    with expect_error(*expected):
        collect(backend, position, **options)
    assert len(backend.requests) < TRIAL_COUNT
