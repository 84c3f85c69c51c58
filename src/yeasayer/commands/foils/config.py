"""The options of `foils`."""

from typing import Any

from yeasayer.core.base_config import BaseConfig, declare_option
from yeasayer.core.configs import DataConfig, ModelConfig


class FoilsConfig(BaseConfig):
    checker: Any = declare_option(
        None,
        "The model that judges entailment and grammar. Default: the writer.",
        "Foils",
        "MODEL",
        str,
        exclude=True,
    )
    limit: int | None = declare_option(
        None, "Try N proofs, spread over the structures.", "Foils", "N", ge=1
    )


FOILS_OPTIONS = (FoilsConfig, DataConfig.select_fields("corpus", "seed"), ModelConfig)
