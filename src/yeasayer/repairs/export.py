"""Build the contents of the rule files from a collection."""

from itertools import zip_longest
from typing import Any

import numpy as np
from scipy.special import softmax

from yeasayer.core.answers import Answers
from yeasayer.core.arrays import Floats
from yeasayer.core.classifiers import CLASSIFIER_LABELS
from yeasayer.core.collection import Collection
from yeasayer.core.outputs import OutputBatch
from yeasayer.core.redaction import shorten_path
from yeasayer.core.repairs import RepairName, RepairPrompts
from yeasayer.evaluation.scores import summarize_outputs
from yeasayer.repairs.decisions import apply_rule
from yeasayer.repairs.logit_bias import compute_logit_bias
from yeasayer.repairs.prompt_calibrators import get_uncensored_mask
from yeasayer.repairs.rule_file import (
    QUANTILE_COUNT,
    AlternativeRule,
    Answer,
    FittedModel,
    MarginCheck,
    Percentiles,
    PromptSpec,
    Rule,
    RuleFile,
    TextClassifierFile,
    ThresholdFile,
)
from yeasayer.repairs.text_classifier import TextClassifier


def build_threshold_file(
    collection: Collection,
    repair: RepairName,
    rule: Rule,
    other_rules: dict[RepairName, AlternativeRule],
) -> ThresholdFile:
    """Build the fingerprinted file for `rule`, with `other_rules` as its alternatives."""
    fields = describe_collection(collection)
    positive, negative, prompt_spec = fields["positive"], fields["negative"], fields["prompt"]
    bias, notes = compute_logit_bias(collection, rule.threshold, positive, negative, prompt_spec)
    position = collection.task.prompt.verdict_position
    location = f", at the verdict's token {position.describe()}" if position else ""
    rule_file = ThresholdFile(
        **fields | dict(rule),
        repair=repair,
        repairs=other_rules,
        rule=_describe_rule(collection.task.prompt.answers, rule, location),
        logit_bias=bias,
        logit_bias_notes=notes,
    )
    return add_fingerprint(rule_file)


def _describe_rule(answers: Answers, rule: Rule, location: str) -> str:
    if rule.classes is None:
        margin = (
            "log P(positive) - log P(negative), each"
            if answers.is_binary
            else "the expected level, with the probability of each level"
        )
        return (
            f"margin = {margin} summed over its spellings{location}. verdict = margin > "
            "threshold. probability = 1 / (1 + exp(-(slope * margin + intercept)))."
        )
    logits = (
        "logit[k] = the sum of (expected level - cut) over the first k cuts"
        if rule.classes.cuts
        else "logit[k] = log P(answer k) + offsets[k]"
    )
    return (
        f"P(answer) is summed over its spellings{location}. {logits}. verdict = the answer with "
        "the highest logit, if its probability exceeds threshold. probabilities = "
        "softmax(slope * logits)."
    )


def build_text_classifier_file(
    collection: Collection, rule: Rule, classifier: TextClassifier, held_out_scores: Floats
) -> TextClassifierFile:
    """Build the fingerprinted file for `rule`, with no reference to the language model."""
    task, columns = collection.task, classifier.columns
    messages = classifier.messages if classifier.messages in columns else None
    prompt_spec = PromptSpec(
        template="\n".join(f"{{{name}}}" for name in columns if name != messages),
        system=None,
        format="chat",
        cue="",
        examples=(),
        reasoning_tokens=0,
        candidate=task.candidate if task.candidate in columns else None,
        context=task.context if task.context in columns else None,
        input_template=None,
        optional=tuple(name for name in task.optional if name in columns),
        messages=messages,
    )
    if held_out_scores.ndim == 2:
        outputs = OutputBatch.from_log_probabilities(held_out_scores)
        percentiles = compute_margin_percentiles(outputs, task.prompt.answers)
    else:
        percentiles = _compute_percentiles(held_out_scores)
    fields = describe_collection(collection, percentiles) | dict(rule)
    fields |= {"model": None, "prompt": prompt_spec, "verdict_position": None}
    return add_fingerprint(
        TextClassifierFile(
            **fields,
            repair="text-classifier",
            repairs={},
            intercept=np.asarray(classifier.intercept).tolist(),
            encoder=classifier.encoder,
        )
    )


def compute_probe_percentiles(rule: Rule, held_out_scores: Floats) -> Percentiles:
    """Return `ProbeFile.scores`."""
    if rule.classes is None:
        return _compute_percentiles(held_out_scores)
    return _compute_percentiles(apply_rule(rule, held_out_scores).probabilities.max(axis=1))


def add_fingerprint[RuleFileT: RuleFile](rule_file: RuleFileT) -> RuleFileT:
    return rule_file.model_copy(update={"fingerprint": rule_file.compute_fingerprint()})


def describe_collection(
    collection: Collection, percentiles: Percentiles | None = None
) -> dict[str, Any]:
    """Return the `RuleFile` fields for the model, the prompt, the answers and the margins.

    `percentiles` replaces those of the margins, for a rule on another score.
    """
    task, setup, answers = collection.task, collection.setup, collection.task.prompt.answers
    source: dict[str, Any] = setup.source
    repair_prompts = setup.repairs or RepairPrompts()
    tokens = source.get("answer_tokens", {})
    token_lists = [tokens.get("positive"), tokens.get("negative"), *tokens.get("others", ())]
    positive, negative, *others = (
        Answer(
            word=forms[0],
            spellings=[*(forms[:1] if CLASSIFIER_LABELS in source else forms)],
            tokens=answer_tokens,
        )
        for forms, answer_tokens in zip_longest(answers.surface_forms, token_lists)
    )
    fields: dict[str, Any] = {
        "positive": positive,
        "negative": negative,
        "others": tuple(others),
        "ordinal": answers.ordinal,
        "pair": task.pair,
        "exact_answers": answers.exact,
        "verdict_position": task.prompt.verdict_position,
        "labels": task.label_scheme,
        "margins": percentiles or compute_margin_percentiles(collection.outputs, answers),
    }
    if "revision" not in source:
        return fields | {"model": None, "prompt": None}
    model = FittedModel(
        name=shorten_path(source["model"]),
        revision=source["revision"],
        precision=source.get("precision"),
        served_by=source.get("server_kind"),
        provider=source.get("provider"),
        server_kind=source.get("requested_server_kind"),
        extra_body=source.get("extra_body", {}),
        checks=_build_margin_checks(collection),
    )
    prompt_spec = PromptSpec(
        template=task.prompt.template,
        system=task.prompt.system,
        format=source.get("format", "chat"),
        cue=task.prompt.cue,
        examples=setup.examples,
        reasoning_tokens=setup.reasoning_tokens,
        candidate=task.candidate,
        context=task.context,
        input_template=repair_prompts.input_template,
        optional=task.optional,
        control_tokens=source.get("control_tokens", ()),
        messages=task.prompt.messages,
        verdict_budget=setup.verdict_budget,
        chat_template=source.get("custom_chat_template"),
        template_args=source.get("template_args", {}),
    )
    return fields | {"model": model, "prompt": prompt_spec}


def _build_margin_checks(collection: Collection) -> list[MarginCheck]:
    """Return the model's output for each content-free placeholder that is not censored."""
    outputs, repair_prompts = collection.variants.get("content-free"), collection.setup.repairs
    if outputs is None or repair_prompts is None:
        return []
    answers = collection.task.prompt.answers
    margins, log_probabilities = summarize_outputs(outputs, answers), outputs.log_probabilities
    assert margins is not None and log_probabilities is not None
    return [
        MarginCheck(
            text=repair_prompts.placeholders[index],
            margin=margins[index],
            probabilities=() if answers.is_binary else softmax(log_probabilities[index]).tolist(),
        )
        for index in np.flatnonzero(get_uncensored_mask(outputs))
    ]


def compute_margin_percentiles(outputs: OutputBatch, answers: Answers) -> Percentiles:
    margins = summarize_outputs(outputs, answers)
    assert margins is not None
    return _compute_percentiles(margins)


def _compute_percentiles(scores: Floats) -> Percentiles:
    quantiles = np.quantile(scores, np.linspace(0, 1, QUANTILE_COUNT))
    return Percentiles(rows=len(scores), quantiles=quantiles.tolist())
