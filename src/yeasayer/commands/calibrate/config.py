"""The options of `calibrate`."""

from yeasayer.core.base_config import BaseConfig, declare_option
from yeasayer.core.configs import RATE_BOUNDS, DataConfig, InferenceConfig, ModelConfig


class CalibrateConfig(BaseConfig):
    base_rate: float = declare_option(
        ..., "The known fraction of true rows.", "Options", "FRACTION", **RATE_BOUNDS
    )


TOKEN_BUDGET_OPTION = InferenceConfig.select_fields("max_new_tokens")
CALIBRATE_OPTIONS = (CalibrateConfig, DataConfig, ModelConfig, TOKEN_BUDGET_OPTION)
