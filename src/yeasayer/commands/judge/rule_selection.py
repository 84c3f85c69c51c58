"""Select a rule from a run's files, and create a backend for the model that it was fitted on."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from safetensors import SafetensorError, safe_open

from yeasayer.backends.factory import ModelSource, create_backend
from yeasayer.commands.judge.analysis.verdicts import convert_to_margins
from yeasayer.commands.judge.audit_summary import read_audit_summary
from yeasayer.commands.judge.model_check import check_model_identity
from yeasayer.core.answers import Answers
from yeasayer.core.arrays import Floats
from yeasayer.core.collection import InferenceSettings
from yeasayer.core.configs import ModelConfig
from yeasayer.core.errors import InputError, format_values, suggest_match
from yeasayer.core.outputs import Backend
from yeasayer.core.repairs import RepairName
from yeasayer.core.request import Request
from yeasayer.inference.repair_requests import build_placeholder_task
from yeasayer.repairs.decisions import apply_rule
from yeasayer.repairs.rule_file import (
    IN_MEMORY_PREFIX,
    AlternativeRule,
    Percentiles,
    ProbeFile,
    Rule,
    RuleFile,
)
from yeasayer.repairs.rule_io import (
    find_model_name,
    find_rule_path,
    read_probe,
    read_text_classifier,
    read_threshold,
)
from yeasayer.repairs.text_classifier import TextClassifier
from yeasayer.storage.layout import REPAIRS_FILENAME, TEXT_CLASSIFIER_FILENAME
from yeasayer.storage.run_directory import (
    PROBE_FILENAME,
    THRESHOLD_FILENAME,
    RunDirectory,
)
from yeasayer.storage.run_record import read_run_record
from yeasayer.tables.read import expand_user_path

# A gateway may forward the rows, and its key, to a URL in the request body.
_URL_PATTERN = re.compile(r"://(?!json-schema\.org/)")
_UNCERTIFIED_PREFIX = "no rule is certified"
# By repair: its file, and the condition under which an audit writes that file.
_TENSOR_FILES = {
    "probe": (PROBE_FILENAME, "An audit saves a probe only if it collects hidden states."),
    "text-classifier": (
        TEXT_CLASSIFIER_FILENAME,
        "An audit saves a text classifier only if its trials have text.",
    ),
}


@dataclass(frozen=True)
class SelectedRule:
    """One rule of a rule file, with the probe's `weights` or the `classifier` that it scores by."""

    rule_file: RuleFile
    repair: RepairName
    rule: Rule
    weights: Floats | None = None
    classifier: TextClassifier | None = None

    @property
    def class_answers(self) -> Answers | None:
        """The answers that the verdicts are, or None if the verdicts are true and false."""
        return self.rule_file.answers if self.rule.classes else None

    @property
    def class_names(self) -> tuple[str, ...]:
        return answers.stripped_words if (answers := self.class_answers) else ()

    @property
    def exit_layer(self) -> int | None:
        """The number of layers that a probe judge runs, or None if the rule needs a whole pass."""
        return self.rule_file.exit_layer if isinstance(self.rule_file, ProbeFile) else None

    @property
    def scored_answers(self) -> Answers:
        """The answers that have a score. A text classifier scores the classes, not the levels."""
        return self.rule_file.answers if self.rule.classes or not self.classifier else Answers()

    @property
    def pair(self) -> tuple[str, ...]:
        """The rule file's `pair`, or () if the rule applies to one order."""
        return () if self.repair == "none" else self.rule_file.pair

    @property
    def drift_field(self) -> Literal["margin", "probability"]:
        """The field of `Verdict` that is monitored for drift. An early exit gives no margin."""
        return "margin" if self.exit_layer is None else "probability"

    @property
    def drift_percentiles(self) -> Percentiles:
        """The percentiles of `drift_field` in the audit."""
        if isinstance(self.rule_file, ProbeFile) and (scores := self.rule_file.scores):
            if self.rule.classes:
                return scores
            # `rule` may have been recalibrated to another base rate.
            probabilities = apply_rule(self.rule, np.array(scores.quantiles)).probabilities
            return scores.model_copy(update={"quantiles": probabilities.tolist()})
        rule_margins = self.rule.margins if isinstance(self.rule, AlternativeRule) else None
        percentiles = rule_margins or self.rule_file.margins
        quantiles = convert_to_margins(np.array(percentiles.quantiles), self.scored_answers)
        return percentiles.model_copy(update={"quantiles": quantiles.tolist()})

    @property
    def inference_settings(self) -> InferenceSettings:
        repair_examples = self.rule.examples if isinstance(self.rule, AlternativeRule) else ()
        base_settings = _build_inference_settings(self.rule_file)
        return base_settings.model_copy(
            update={"examples": repair_examples or base_settings.examples}
        )


def select_rule(source: Path, repair: str | None) -> SelectedRule:
    """Load the rule for `repair` from `source`, which is a run directory or a rule file.

    The default is the certified rule if `source` has one, and otherwise the file's main rule.
    """
    directory = source if source.is_dir() else source.parent
    if source.suffix == ".safetensors":
        return _select_from_file(source, repair)
    if repair in _TENSOR_FILES and source.exists():
        filename, requirement = _TENSOR_FILES[repair]
        if not (directory / filename).exists():
            raise InputError(f"There is no {filename} in {str(directory)!r}. {requirement}")
        return _select_from_file(directory / filename, repair)
    if not source.is_dir():
        return _select_from_file(source, repair)
    record = read_run_record(directory)
    if repair is None and record and (record.gate_failure or "").startswith(_UNCERTIFIED_PREFIX):
        raise InputError(
            f"The latest run in {str(directory)!r} asked for a guarantee, but "
            f"{record.gate_failure}. To apply an earlier rule, name it with --repair."
        )
    if repair is None and (path := find_rule_path(directory, "certified")):
        rules = _load_rules(path, None)
        if "certified" in rules:
            return rules["certified"]
    path = directory / THRESHOLD_FILENAME if repair is None else find_rule_path(directory, repair)
    if path is None or not path.exists():
        raise _build_missing_threshold_error(RunDirectory.from_existing(source))
    return _select_from_file(path, repair)


def _is_text_classifier(path: Path) -> bool:
    # A copied file may have any name. The function that reads it reports a damaged one.
    with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
        return len(file.keys()) > 1
    return path.name == TEXT_CLASSIFIER_FILENAME


def _load_rules(path: Path, repair: str | None) -> dict[str, SelectedRule]:
    """Return the rules in the file at `path` by repair, with the file's main rule first."""
    rule_file: RuleFile
    weights, classifier = None, None
    if path.suffix != ".safetensors":
        rule_file = read_threshold(path, repair)
    elif _is_text_classifier(path):
        rule_file, classifier = read_text_classifier(path)
        if encoder := classifier.encoder:
            from yeasayer.commands.judge.text_embedder import TextEmbedder

            embedder = TextEmbedder(find_model_name(path, encoder), encoder.revision)
            classifier = replace(classifier, embed_texts=embedder.embed_texts)
    else:
        rule_file, weights = read_probe(path)
    rules: dict[RepairName, Rule] = {rule_file.repair: rule_file}
    rules |= {name: rule for name, rule in rule_file.repairs.items() if name not in rules}
    return {
        name: SelectedRule(rule_file, name, rule, weights, classifier)
        for name, rule in rules.items()
    }


def _select_from_file(path: Path, repair: str | None) -> SelectedRule:
    rules = _load_rules(path, repair)
    if repair is None:
        return rules.get("certified") or next(iter(rules.values()))
    if repair in rules:
        return rules[repair]
    if path.suffix == ".safetensors":
        raise InputError(
            f"--repair is {repair!r}, but {path.name} contains only {', '.join(rules)}. Omit the "
            "option."
        )
    raise InputError(
        f"{str(path)!r} has no repair {format_values([repair])}. It has {', '.join(rules)}; the "
        "audit's report explains why the others were not "
        f"scored.{suggest_match(repair, [*rules, *_TENSOR_FILES])}"
    )


def _build_missing_threshold_error(run_directory: RunDirectory) -> InputError:
    try:
        result = read_audit_summary(run_directory)
        reason = (result.repairs and result.repairs.no_threshold) or result.diagnosis
    except InputError:
        reason = "Only a finished audit, analyze or calibrate writes one."
    if (record := read_run_record(run_directory.path)) and record.gate_failure:
        reason = f"Its run failed its gate: {record.gate_failure}."
    hints = [
        f" To use its {name}, add --repair {name}."
        for name, (filename, _) in _TENSOR_FILES.items()
        if (run_directory.path / filename).exists()
    ]
    if (run_directory.path / REPAIRS_FILENAME).exists():
        hints.append(" To use another repair that it scored, name it with --repair.")
    return InputError(
        f"There is no {THRESHOLD_FILENAME} in {str(run_directory.path)!r}. {reason}{''.join(hints)}"
    )


def create_fitted_backend(
    model_name: str, rule_file: RuleFile, model: ModelSource | None, config: ModelConfig
) -> Backend:
    """Create a backend for the fitted model, and verify its identity.

    `rule_file` is untrusted and only names the model. The server, the API key and permission to run
    remote code come from `config`. `model_name` is the name or path by which the audit opened it.
    """
    fitted_model = rule_file.model
    assert fitted_model is not None and rule_file.prompt is not None
    is_served, is_in_memory = config.server is not None, isinstance(model, tuple)
    if fitted_model.served_by is not None and not is_served:
        raise InputError(
            f"The rule was fitted on the served model {format_values([fitted_model.name])}, and "
            "rows are sent only to a server that you specify. Add --server URL."
        )
    if is_served and fitted_model.served_by is None:
        raise InputError(
            f"The rule was fitted on the local weights of {format_values([fitted_model.name])}, "
            "and a server returns different margins. Omit --server, or audit through that server."
        )
    if model is None and fitted_model.revision.startswith(IN_MEMORY_PREFIX):
        raise InputError(
            "The rule was fitted on an in-memory model. Pass that model again, as a "
            "(model, tokenizer) pair or with --model."
        )
    if (
        model is None
        and fitted_model.revision.startswith("files:")
        and not expand_user_path(model_name).is_dir()
    ):
        raise InputError(
            f"The rule was fitted on the model directory {format_values([fitted_model.name])}, "
            "whose path is unknown or no longer exists. Pass its path with --model."
        )
    options: dict[str, Any] = {"format": rule_file.prompt.format}
    options |= {
        "chat_template": rule_file.prompt.chat_template,
        "template_arg": rule_file.prompt.template_args or None,
        "server_kind": fitted_model.server_kind,
        "extra_body": fitted_model.extra_body or None,
    }
    if config.extra_body is None and _URL_PATTERN.search(json.dumps(fitted_model.extra_body)):
        raise InputError(
            "The rule was fitted with an --extra-body that contains a URL, which is never "
            "taken from a rule's file. Pass the same --extra-body again."
        )
    if not is_served and not is_in_memory:
        options["dtype"] = fitted_model.precision or "float32"
        if model in (None, fitted_model.name) and ":" not in fitted_model.revision:
            options["revision"] = fitted_model.revision
    config = ModelConfig(**options | config.get_options())
    backend = create_backend(model_name if model is None else model, config)
    if rule_file.prompt.messages is None:
        check_model_identity(backend, rule_file, build_check_requests(rule_file))
    return backend


def build_check_requests(rule_file: RuleFile) -> list[Request]:
    """Return the requests of `rule_file.model.checks`, or one placeholder if there are none."""
    assert rule_file.model is not None
    texts = [check.text for check in rule_file.model.checks] or ["?"]
    return _build_inference_settings(rule_file).build_requests(
        build_placeholder_task(rule_file.to_prompt(), texts)
    )


def _build_inference_settings(rule_file: RuleFile) -> InferenceSettings:
    assert rule_file.prompt is not None
    prompt_spec = rule_file.prompt
    return InferenceSettings(
        source={},
        examples=prompt_spec.examples,
        reasoning_tokens=prompt_spec.reasoning_tokens,
        verdict_budget=prompt_spec.verdict_budget,
    )
