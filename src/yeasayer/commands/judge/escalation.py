"""Create the second judge, and check that it can take the first judge's abstained rows."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from yeasayer.commands.judge.audited_rule import AuditedRule
from yeasayer.commands.judge.config import JUDGE_OPTIONS, EscalationConfig
from yeasayer.commands.judge.rule_runner import RuleRunner, Store
from yeasayer.core.base_config import ConfigSet
from yeasayer.core.configs import ModelConfig
from yeasayer.core.errors import InputError, format_values
from yeasayer.core.options import format_flag
from yeasayer.repairs.rule_file import RuleFile
from yeasayer.tasks.label_meanings import STANDARD_LABELS, normalize_label

_OPTION_PREFIX = "escalate_"
_BOOLS = ("true", "false")
_SECOND_JUDGE_FLAG = re.compile(
    r"(?<![\w-])--(repair|model|server|api-key-env|margin-column)(?![\w-])"
)


@contextmanager
def rename_second_judge_options() -> Iterator[None]:
    """Attribute an `InputError` to the second judge, and make it name that judge's options."""
    try:
        yield
    except InputError as error:
        message = _SECOND_JUDGE_FLAG.sub(
            lambda match: format_flag(_OPTION_PREFIX + match[1]), str(error.args[0])
        )
        raise type(error)(f"The judge of --escalate failed. {message}") from error


def create_second_runner(configs: ConfigSet, store: Store) -> RuleRunner:
    """Create the runner of `escalate`, which inherits no model option but the local device."""
    config = configs[EscalationConfig]
    options = {
        name.removeprefix(_OPTION_PREFIX): value
        for name, value in config.get_options().items()
        if name.startswith(_OPTION_PREFIX)
    }
    with rename_second_judge_options():
        audited_rule = AuditedRule.from_source(config.escalate, config.escalate_repair)
        rule_file = audited_rule.selected_rule.rule_file
        is_loaded = isinstance(config.escalate_model, tuple)
        if rule_file.model and rule_file.model.served_by is None and not is_loaded:
            options["device"] = configs[ModelConfig].local_device
        # The options that rename the input's columns apply to each judge that has such a field.
        for role in ("candidate", "context", "messages"):
            if getattr(rule_file.prompt, role, None):
                options[role] = configs.options.get(role)
        second_configs = ConfigSet(options, JUDGE_OPTIONS)
        return RuleRunner(audited_rule, config.escalate_model, store, second_configs)


def check_label_agreement(first: RuleRunner, second: RuleRunner) -> None:
    """Raise `InputError` if the two audits assigned one label to different classes."""
    first_names, second_names = (runner.selected_rule.class_names for runner in (first, second))
    if first_names != second_names:
        raise InputError(
            f"The verdicts of the run of --escalate are {format_values(second_names or _BOOLS)}; "
            f"expected {format_values(first_names or _BOOLS)}. Audit both with the same --answers."
        )
    if (
        first_names
        and first.selected_rule.rule_file.ordinal != second.selected_rule.rule_file.ordinal
    ):
        raise InputError("Only one of the two judges has levels. Audit both with --ordinal.")
    _check_positive_class(first.selected_rule.rule_file, second.selected_rule.rule_file)
    schemes = [runner.selected_rule.rule_file.labels for runner in (first, second)]
    first_classes, second_classes = (scheme.classes if scheme else {} for scheme in schemes)
    if conflicts := [
        label
        for label, value in first_classes.items()
        if len({value, second_classes.get(label)} - {None}) == 2
    ]:
        raise InputError(
            f"The run of --escalate assigns the labels {format_values(conflicts)} to other "
            "answers. Audit both with the same --merge."
            if first_names
            else f"The run of --escalate gives the labels {format_values(conflicts)} the opposite "
            "meaning, so its verdicts would be inverted. Audit both with the same --positive."
        )


def _check_positive_class(first: RuleFile, second: RuleFile) -> None:
    """Raise `InputError` if a true verdict has another meaning, even with labels that agree."""
    if bool(first.pair) != bool(second.pair):
        raise InputError("Only one of the two judges compares pairs. Audit both with --pair.")
    if len(first.pair) == 2 and first.pair == second.pair[::-1]:
        raise InputError(
            "The run of --escalate has the columns of --pair in the opposite order, so its "
            "verdicts would be inverted. Audit both with the same order."
        )
    words, second_words = (
        [*map(normalize_label, rule_file.answers.stripped_words)] for rule_file in (first, second)
    )
    # Words such as yes and no may answer opposite questions, so their order shows nothing.
    if not first.pair and words == second_words[::-1] and not {*words} <= STANDARD_LABELS.keys():
        raise InputError(
            "The run of --escalate has its --answers in the opposite order, so its verdicts would "
            "be inverted. Audit both with the same order."
        )
