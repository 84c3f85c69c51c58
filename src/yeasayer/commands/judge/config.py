"""The options of `judge`."""

from pathlib import Path
from typing import Any

from yeasayer.core.base_config import BaseConfig, declare_option
from yeasayer.core.configs import (
    CLUSTER_FIELDS,
    FILE_FIELDS,
    LABEL_FIELDS,
    RATE_BOUNDS,
    SERVER_FIELDS,
    WEIGHT_FIELDS,
    DataConfig,
    ModelConfig,
)


class JudgeConfig(BaseConfig):
    """Selects the rule to apply and the model to run."""

    repair: str | None = declare_option(
        None, "A repair that the audit scored. Default: certified, else threshold.", "Rule", "NAME"
    )
    base_rate: float | None = declare_option(
        None,
        "The fraction of true rows that the probabilities assume.",
        "Rule",
        "FRACTION",
        **RATE_BOUNDS,
    )
    model: Any = declare_option(
        None,
        "The current location of the fitted model. Any other model is rejected.",
        "Rule",
        "MODEL",
        str,
    )


class EscalationConfig(BaseConfig):
    """The second judge. It takes none of the first judge's server or cluster options."""

    escalate: Any = declare_option(
        None, "Send the abstained rows to this run's judge.", "Escalation", "RUN", Path
    )
    escalate_repair: str | None = declare_option(
        None, "The second judge's repair.", "Escalation", "NAME"
    )
    escalate_model: Any = declare_option(
        None, "The current location of the second judge's model.", "Escalation", "MODEL", str
    )
    escalate_server: str | None = declare_option(
        None, "The second judge's server.", "Escalation", "URL", exclude=True
    )
    escalate_api_key_env: str | None = declare_option(
        None, "The variable that holds that server's key.", "Escalation", "NAME", exclude=True
    )
    escalate_margin_column: str | None = declare_option(
        None, "The second judge's imported margins.", "Escalation", "COLUMN"
    )


class WriteConfig(BaseConfig):
    """The options of `Judge.write` that other commands do not have."""

    keep: str | list[str] | None = declare_option(
        None, "Copy this column beside the verdicts.", "Data", "COLUMN", list[str]
    )
    states: Any = declare_option(
        None, "The rows' states, for a probe fitted on imported ones.", "Data", "FILE.npy", Path
    )
    fail_under: float | None = declare_option(
        None,
        "Exit with code 1 if balanced accuracy on the file's labels is below this, or the "
        "guarantee is violated.",
        "Rule",
        "FRACTION",
        ge=0,
        le=1,
    )


JUDGE_OPTIONS = (
    JudgeConfig,
    DataConfig.select_fields("candidate", "context", "messages", "margin_column"),
    ModelConfig.select_fields(*WEIGHT_FIELDS, *SERVER_FIELDS, *CLUSTER_FIELDS),
    EscalationConfig,
)
WRITE_OPTIONS = (DataConfig.select_fields(*FILE_FIELDS, *LABEL_FIELDS, "group"), WriteConfig)
