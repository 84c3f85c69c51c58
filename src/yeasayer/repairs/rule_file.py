"""The schemas of the rule files, each of which suffices to judge new rows."""

import hashlib
import json
from operator import is_none, not_
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from yeasayer.core.answers import Answers
from yeasayer.core.classification import ClassificationMetrics
from yeasayer.core.label_scheme import LabelScheme
from yeasayer.core.prompt import PlainTextPrompt, Prompt
from yeasayer.core.records import Estimate, Record
from yeasayer.core.repairs import Examples, RepairName
from yeasayer.core.replies.position import VerdictPosition
from yeasayer.repairs.guarantee import Guarantee
from yeasayer.repairs.results import Calibration, ClassRule, Repair, SegmentThresholds

QUANTILE_COUNT = 101
# Starts the revision of a model that was passed as an object.
IN_MEMORY_PREFIX = "weights:"


class MarginCheck(Record):
    """The model's margin when every prompt field is set to `text`.

    With more than two answers, `margin` is the result of `summarize_outputs`, and `probabilities`
    has each answer's normalized probability.
    """

    text: str
    margin: float
    probabilities: tuple[float, ...] = Field(default=(), exclude_if=not_)


class FittedModel(Record):
    """The model that a rule was fitted on. The URL of a served model is not stored.

    Attributes:
        provider: The backend that a gateway named in its replies.
        server_kind: The `--server-kind` of the audit. `served_by` is the kind in effect.
        extra_body: The `--extra-body` of the audit, which cannot contain a secret.
    """

    name: str
    revision: str
    precision: str | None
    served_by: str | None
    checks: list[MarginCheck] = Field(max_length=10)
    provider: str | None = None
    server_kind: str | None = Field(default=None, exclude_if=is_none)
    extra_body: dict[str, JsonValue] = Field(default_factory=dict, exclude_if=not_)


class Tokens(Record):
    """The token ids of a surface form, up to the first one that differs from the other answer."""

    ids: list[int] = Field(min_length=1)
    text: str


class Answer(Record):
    word: str
    spellings: list[str]
    tokens: list[Tokens] | None


class PromptSpec(Record):
    """The settings that turn a row into a prompt.

    Attributes:
        cue: The answer prefix, which follows the prompt in completion format only.
        candidate: The field that contains the claim.
        context: The field that contains the evidence.
        optional: The fields that may be empty in a row.
        control_tokens: The control tokens in the template, which are encoded as special tokens. If
            empty, the rule was fitted with the whole template encoded as plain text.
        verdict_budget: The maximum number of tokens in which a reply must reach its verdict.
        messages: The column whose chat messages are sent as turns.
        chat_template: The text of the `--chat-template` that replaces the model's template.
        template_args: The variables of the chat template.
    """

    template: str
    system: str | None
    format: Literal["chat", "completion"]
    cue: str
    examples: Examples
    reasoning_tokens: int = Field(ge=0, le=32_768)
    candidate: str | None
    context: str | None
    input_template: str | None
    optional: tuple[str, ...] = ()
    control_tokens: tuple[str, ...] = Field(default=(), exclude_if=lambda tokens: not tokens)
    verdict_budget: int | None = Field(default=None, ge=1, le=32_768, exclude_if=is_none)
    messages: str | None = Field(default=None, exclude_if=is_none)
    chat_template: str | None = Field(default=None, exclude_if=is_none)
    template_args: dict[str, JsonValue] = Field(default_factory=dict, exclude_if=not_)


class Percentiles(Record):
    """Percentiles 0 to 100 of the `rows` margins that a rule was fitted on."""

    rows: int = Field(gt=0)
    quantiles: Annotated[list[float], Field(min_length=QUANTILE_COUNT, max_length=QUANTILE_COUNT)]


class Rule(Record):
    """Predict true when the score exceeds `threshold`. The metrics are out-of-fold.

    Attributes:
        abstain_above: If set, a score above this and at most `threshold` gets no verdict.
        classes: Set with more than two classes. `threshold` and `abstain_above` then apply to the
            probability of the most probable class, so a rule that never abstains has a `threshold`
            of 0.
    """

    threshold: float
    calibration: Calibration
    balanced_accuracy: Estimate | None
    metrics: ClassificationMetrics | None = Field(default=None, exclude_if=is_none)
    abstain_above: float | None = Field(default=None, exclude_if=is_none)
    guarantee: Guarantee | None = Field(default=None, exclude_if=is_none)
    segments: SegmentThresholds | None = Field(default=None, exclude_if=is_none)
    classes: ClassRule | None = Field(default=None, exclude_if=is_none)

    @classmethod
    def from_repair(cls, repair: Repair) -> Self:
        """Return the rule of `repair`, whose `threshold` must not be None."""
        metrics = repair.model_dump(include={*ClassificationMetrics.model_fields})
        fields = repair.model_dump(include={*Rule.model_fields})
        return cls.model_validate(fields | {"metrics": metrics or None})


class AlternativeRule(Rule):
    """An alternative repair. If it adds `examples` to the prompt, `margins` is their result."""

    examples: Examples = ()
    margins: Percentiles | None = None


class RuleFile(Rule):
    """A rule with its model, prompt and answers. Imported margins have no `model` or `prompt`.

    Attributes:
        fingerprint: A hash of the model, prompt and answers, which detects edits to them.
        margin_column: The `--margin-column` that imported margins were read with.
        verdict_position: Where a reply has its verdict, or None for its first token.
        labels: How the audit read its labels, if they came from a table.
        others: The answers after the first two, which are then not positive and negative.
        ordinal: The answers are levels, in ascending order.
        pair: `Task.pair`. Every rule but `none` then applies to the preference of both orders.
    """

    format: Literal[1] = 1
    repair: RepairName
    model: FittedModel | None
    prompt: PromptSpec | None
    positive: Answer
    negative: Answer
    exact_answers: bool
    margins: Percentiles
    repairs: dict[RepairName, AlternativeRule]
    fingerprint: str = ""
    margin_column: str | None = Field(default=None, exclude_if=lambda name: name is None)
    verdict_position: VerdictPosition | None = Field(default=None, exclude_if=is_none)
    labels: LabelScheme | None = Field(default=None, exclude_if=is_none)
    others: tuple[Answer, ...] = Field(default=(), exclude_if=not_)
    ordinal: bool = Field(default=False, exclude_if=not_)
    pair: tuple[str, ...] = Field(default=(), max_length=2, exclude_if=not_)

    @model_validator(mode="after")
    def _check_verdict_budget(self) -> Self:
        if self.prompt and self.verdict_position and self.prompt.verdict_budget is None:
            raise ValueError("verdict_position requires prompt.verdict_budget")
        return self

    @model_validator(mode="after")
    def _check_class_counts(self) -> Self:
        rules: list[Rule] = [self, *self.repairs.values()]
        counts = {rule.classes.class_count if rule.classes else 2 for rule in rules}
        answer_count = 2 + len(self.others)
        # Ordinal answers may also have pass/fail labels.
        if counts != {answer_count} and not (self.ordinal and counts == {2}):
            raise ValueError(f"each rule must have {answer_count} classes, one for each answer")
        return self

    @property
    def class_count(self) -> int:
        """The number of verdicts. It is 2 for ordinal answers with pass/fail labels."""
        return self.classes.class_count if self.classes else 2

    @property
    def answers(self) -> Answers:
        words = [answer.word for answer in (self.positive, self.negative, *self.others)]
        return Answers.from_words(words, exact=self.exact_answers, ordinal=self.ordinal)

    def to_prompt(self) -> Prompt:
        assert self.prompt is not None
        prompt_class = Prompt if self.prompt.control_tokens else PlainTextPrompt
        return prompt_class(
            self.prompt.template,
            self.prompt.system,
            self.answers,
            self.prompt.cue,
            self.verdict_position,
            self.prompt.messages,
        )

    def compute_fingerprint(self) -> str:
        """Return the fingerprint. Its keys are stored data, whatever the attributes are named."""
        model = self.model and (self.model.revision, self.model.precision)
        request: dict[str, object] = {
            "prompt": self.prompt and _serialize_prompt(self.prompt),
            "positive": _serialize_answer(self.positive),
            "negative": _serialize_answer(self.negative),
            "exact_answers": self.exact_answers,
        }
        position = self.verdict_position
        request |= _select_set_values(
            verdict_position=position
            and [position.field, position.marker, position.starts_in_thinking],
            server_kind=self.model and self.model.server_kind,
            extra_body=self.model and self.model.extra_body,
            others=[_serialize_answer(answer) for answer in self.others],
            ordinal=self.ordinal,
            pair=self.pair,
        )
        examples = {name: rule.examples for name, rule in self.repairs.items() if rule.examples}
        content = json.dumps([model, request, examples], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]


def _select_set_values(**values: object) -> dict[str, object]:
    """Drop the empty values. A later field is hashed only when set, so that saved rules match."""
    return {name: value for name, value in values.items() if value}


def _serialize_prompt(prompt: PromptSpec) -> dict[str, object]:
    return {
        "template": prompt.template,
        "system": prompt.system,
        "format": prompt.format,
        "cue": prompt.cue,
        "examples": prompt.examples,
        "reasoning_tokens": prompt.reasoning_tokens,
        "candidate": prompt.candidate,
        "context": prompt.context,
        "input_template": prompt.input_template,
        **_select_set_values(
            control_tokens=prompt.control_tokens,
            verdict_budget=prompt.verdict_budget,
            messages=prompt.messages,
            chat_template=prompt.chat_template,
            template_args=prompt.template_args,
        ),
    }


def _serialize_answer(answer: Answer) -> dict[str, object]:
    tokens = [{"ids": token.ids, "text": token.text} for token in answer.tokens or ()]
    return {
        "word": answer.word,
        "spellings": answer.spellings,
        "tokens": None if answer.tokens is None else tokens,
    }


class ThresholdFile(RuleFile):
    """A rule on the margin.

    Attributes:
        logit_bias: The equivalent bias, by token id.
        logit_bias_notes: The conditions under which `logit_bias` gives different verdicts.
    """

    rule: str
    logit_bias: dict[str, float] | None
    logit_bias_notes: list[str]


class ProbeFile(RuleFile):
    """The score is `state @ weights + intercept`, for the state at one layer and position.

    With more than two classes, `weights` has a column and `intercept` a value for each.

    Attributes:
        scores: The percentiles of the held-out scores or, with more than two classes, of the
            verdict's probability. If set, a judge runs only the layers below `layer`, and monitors
            these for drift, since it has no margin.
    """

    position: Literal["last_input", "answer", "mean"]
    layer: int = Field(ge=0)
    intercept: float | tuple[float, ...]
    scores: Percentiles | None = Field(default=None, exclude_if=is_none)

    @model_validator(mode="after")
    def _check_early_exit(self) -> Self:
        is_generated = self.verdict_position or (self.prompt and self.prompt.reasoning_tokens)
        if self.scores and (is_generated or self.position == "answer"):
            raise ValueError("scores requires a probe on the input, with no token generated first")
        return self

    @property
    def exit_layer(self) -> int | None:
        """The number of layers that a judge runs, or None if it makes a whole pass."""
        return self.layer if self.scores else None


class TextClassifierFile(RuleFile):
    """A rule on the score of a `TextClassifier`.

    It has no `model`. Its `prompt` only names the fields that it reads, and its `margins` are the
    classifier's held-out scores.

    Attributes:
        encoder: The text encoder, if the features are its embeddings and not n-grams.
    """

    intercept: float | tuple[float, ...]
    encoder: FittedModel | None = Field(default=None, exclude_if=is_none)
