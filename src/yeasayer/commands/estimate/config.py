"""The options of `estimate`."""

from pathlib import Path

from yeasayer.commands.judge.config import JudgeConfig
from yeasayer.core.base_config import BaseConfig, declare_option
from yeasayer.core.configs import (
    CLUSTER_FIELDS,
    FILE_FIELDS,
    LABEL_FIELDS,
    OUTPUT_COLUMN_FIELDS,
    SERVER_FIELDS,
    WEIGHT_FIELDS,
    DataConfig,
    ModelConfig,
)


class EstimateConfig(BaseConfig):
    run: str | Path | None = declare_option(
        None,
        "The judge's audit, whose error rates stand in for missing labels.",
        "Rule",
        "RUN",
        Path,
    )
    by: str | None = declare_option(
        None, "Compare the systems that this column names.", "Data", "COLUMN"
    )


# These are passed on to `Judge`, if the rows are not judged yet.
JUDGE_RUN_OPTIONS = (
    JudgeConfig.select_fields("repair", "model"),
    ModelConfig.select_fields(*WEIGHT_FIELDS, *SERVER_FIELDS, *CLUSTER_FIELDS),
)
ESTIMATE_OPTIONS = (
    EstimateConfig,
    DataConfig.select_fields(
        *LABEL_FIELDS,
        *OUTPUT_COLUMN_FIELDS,
        *FILE_FIELDS,
        *("group", "answers", "ordinal", "verdict_field", "verdict_after", "seed"),
    ),
    *JUDGE_RUN_OPTIONS,
)
