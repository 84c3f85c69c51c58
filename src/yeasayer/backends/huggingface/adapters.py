"""PEFT adapters: their files, their base model's head, and the state of a loaded one."""

import json
from collections.abc import Mapping
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.utils.hub import cached_file

from yeasayer.backends.huggingface.model_files import ADAPTER_CONFIG_NAME, ModelLocation
from yeasayer.core.errors import InputError, format_values

# These methods are implemented entirely by layers inside the base model. Others need
# `PeftModel.forward`, which adds virtual tokens or selects an adapter for each position.
LAYER_PEFT_TYPES = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "VERA", "LN_TUNING")
_WEIGHTS_FILENAME = "adapter_model.safetensors"
_KEY_PREFIX = "base_model.model."
_HEAD_WEIGHT_NAMES = ("score.weight", "classifier.weight", "classifier.out_proj.weight")
# The attributes of an adapter layer that change its output, but are not in its state dict.
_LAYER_STATE_NAMES = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")


class Adapter:
    """The saved adapter at `location`."""

    def __init__(self, location: ModelLocation) -> None:
        self._location = location
        if find_spec("peft") is None:
            raise InputError(
                f"The adapter {location.name!r} needs the package peft. Run `pip install peft`."
            )
        settings = json.loads(self._download_file(ADAPTER_CONFIG_NAME).read_bytes())
        _check_adapter_settings(location.name, settings)
        self.is_classifier = settings.get("task_type") == "SEQ_CLS"

    @property
    def label_count(self) -> int | None:
        """The number of outputs of the saved classification head, if there is one."""
        shapes = (self.tensor_shapes.get(name) for name in _HEAD_WEIGHT_NAMES)
        return next((shape[0] for shape in shapes if shape), None)

    @cached_property
    def tensor_shapes(self) -> dict[str, list[int]]:
        """The shape of each saved tensor, by its name in the base model."""
        # Requiring this file also keeps peft from falling back to a pickle.
        with safe_open(self._download_file(_WEIGHTS_FILENAME), "pt") as file:
            keys = file.keys()
            return {key.removeprefix(_KEY_PREFIX): file.get_slice(key).get_shape() for key in keys}

    def has_file(self, filename: str) -> bool:
        options = {"_raise_exceptions_for_missing_entries": False}
        location = self._location
        return cached_file(location.name, filename, revision=location.commit, **options) is not None

    def attach(self, model: PreTrainedModel) -> None:
        """Insert the adapter's layers into `model`. Merging would round them to its dtype."""
        from peft import PeftModel

        embedding = model.get_input_embeddings()
        prefix = next(name for name, module in model.named_modules() if module is embedding)
        for suffix in ("weight", "base_layer.weight"):
            # An adapter that was trained with added tokens saves the resized embedding.
            if shape := self.tensor_shapes.get(f"{prefix}.{suffix}"):
                model.resize_token_embeddings(shape[0], mean_resizing=False)
        directory = self._download_file(_WEIGHTS_FILENAME).parent
        PeftModel.from_pretrained(
            model, directory, strict_adapter_check="error", torch_device="cpu"
        )

    def _download_file(self, filename: str) -> Path:
        return Path(str(cached_file(self._location.name, filename, revision=self._location.commit)))


def unwrap_peft_model(model: Any) -> Any:
    """Return the transformers model inside a `PeftModel`, with its adapter layers, or `model`."""
    for adapter_name, config in getattr(model, "peft_config", {}).items():
        _check_adapter_settings(adapter_name, config.to_dict())
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def serialize_adapter_state(model: PreTrainedModel) -> bytes:
    """Return the settings that determine how `model` applies its adapters; empty if it has none."""
    configs = getattr(model, "peft_config", None)
    if not configs:
        return b""
    layer_states = [
        [getattr(module, name, None) for name in _LAYER_STATE_NAMES]
        for module in model.modules()
        if isinstance(getattr(module, "disable_adapters", None), bool)
    ]
    settings = {name: config.to_dict() for name, config in configs.items()}
    return json.dumps(
        [settings, layer_states],
        default=lambda value: sorted(value) if isinstance(value, set) else str(value),
    ).encode()


def _check_adapter_settings(name: str, settings: Mapping[str, Any]) -> None:
    peft_type, task_type = (
        getattr(value, "value", value) for value in map(settings.get, ("peft_type", "task_type"))
    )
    if settings.get("alora_invocation_tokens"):
        peft_type = "activated LoRA"
    if peft_type not in LAYER_PEFT_TYPES:
        raise InputError(
            f"The adapter {name!r} has the peft_type {format_values([peft_type])}; the supported "
            f"types are {', '.join(LAYER_PEFT_TYPES)}. Merge it into its base model, or audit it "
            "through a server."
        )
    if task_type not in (None, "CAUSAL_LM", "SEQ_CLS"):
        raise InputError(
            f"The adapter {name!r} has the task_type {format_values([task_type])}; expected "
            "'CAUSAL_LM' or 'SEQ_CLS'."
        )
