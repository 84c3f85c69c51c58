"""The options of `qa`."""

from yeasayer.core.base_config import BaseConfig, declare_option
from yeasayer.core.configs import FILE_FIELDS, DataConfig, InferenceConfig, ModelConfig, ModelName
from yeasayer.core.options import DEFAULT_NEW_TOKENS

DEFAULT_ENTAILMENT = "facebook/bart-large-mnli"
MAX_SAMPLES = 100


class QaConfig(BaseConfig):
    question: str | None = declare_option(None, "The column of questions.", "Data", "COLUMN")
    answer: str | None = declare_option(
        None, "The answers that count as correct: a list, or text with | between.", "Data", "COLUMN"
    )
    samples: int = declare_option(
        5, "Sampled replies to each question.", "Inference", "N", ge=2, le=MAX_SAMPLES
    )
    max_new_tokens: int = declare_option(
        DEFAULT_NEW_TOKENS, "The maximum length of a reply.", "Inference", "N", ge=2, le=1024
    )
    entailment: ModelName = declare_option(
        DEFAULT_ENTAILMENT, "The model that compares meanings, or none.", "Inference", "MODEL"
    )


QA_OPTIONS = (
    QaConfig,
    DataConfig.select_fields("group", *FILE_FIELDS, "limit", "seed"),
    InferenceConfig.select_fields("encoder"),
    ModelConfig,
)
