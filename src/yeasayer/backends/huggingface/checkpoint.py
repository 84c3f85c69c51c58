"""A causal language model or a sequence classifier, whose weights are loaded lazily."""

import gc
import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils.hub import cached_file

from yeasayer.backends.huggingface.adapters import Adapter, unwrap_peft_model
from yeasayer.backends.huggingface.architecture import (
    has_bidirectional_attention,
    supports_prefix_cache,
)
from yeasayer.backends.huggingface.arithmetic import (
    convert_to_mixed,
    get_residual_dtype,
    restore_float32_buffers,
)
from yeasayer.backends.huggingface.chat_template import load_processor_template
from yeasayer.backends.huggingface.devices import (
    build_device_map_options,
    choose_device,
    choose_reduced_precision,
)
from yeasayer.backends.huggingface.linears import pack_weights
from yeasayer.backends.huggingface.loaded_model import (
    compute_model_digest,
    get_self_check_results,
    has_custom_hooks,
)
from yeasayer.backends.huggingface.memory import disable_weight_mmap
from yeasayer.backends.huggingface.model_files import (
    ModelLocation,
    catch_load_errors,
    resolve_model_location,
)
from yeasayer.backends.huggingface.quantization import (
    check_quantization,
    decompress_weights,
    get_quantization_settings,
    hide_quantizer_progress,
)
from yeasayer.backends.huggingface.truncation import skip_later_layers, truncate_model
from yeasayer.core.errors import InputError, ResourceError, format_values
from yeasayer.core.precision import AUTO, FLOAT32, MIXED

_CLASSIFIER_SUFFIX = "ForSequenceClassification"
_TASK_HEADS = ("Classification", "QuestionAnswering", "MultipleChoice", "Reward")


class Checkpoint:
    """A model or an adapter, by Hub name or directory. Its config and tokenizer load eagerly.

    Attributes:
        is_shared: Whether several backends use it, so that one whole copy must serve them all.
    """

    is_shared = False

    def __init__(
        self,
        name: str,
        *,
        revision: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.device = choose_device(device)
        self.reduced_precision = choose_reduced_precision(dtype, self.device.type)
        self.can_fall_back = dtype in (None, AUTO)
        # An automatic precision is float32 until the reduced one has passed its check.
        self.precision = FLOAT32 if self.can_fall_back else str(dtype)
        self.self_check_results: dict[object, object] = {}
        self._trust_remote_code = trust_remote_code
        with catch_load_errors(name):
            self._location = location = resolve_model_location(name, revision)
            self.name, self.revision = location.name, location.revision
            self.cache_revision = self.revision
            self._base = location.base or location
            self._adapter = Adapter(location) if location.base else None
            self.config = self._load_config()
            self.tokenizer = self._load_tokenizer()
        architectures = self.config.architectures or ()
        self.is_classifier = bool(self._adapter and self._adapter.is_classifier) or (
            _has_classifier_head(name, architectures)
        )
        check_quantization(name, self.config)
        if self.is_classifier:
            return
        is_causal = (
            type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING
            or type(self.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            or trust_remote_code
        )
        is_masked = any("MaskedLM" in class_name for class_name in architectures)
        if is_masked or not is_causal or not _is_left_to_right(self.config):
            raise _build_not_causal_error(name, self.config)

    def _load_config(self) -> PreTrainedConfig:
        config: PreTrainedConfig = self._load_pretrained(AutoConfig, self._base)
        if (adapter := self._adapter) and adapter.is_classifier:
            if adapter.has_file("config.json"):
                config.id2label = self._load_pretrained(AutoConfig, self._location).id2label
            if adapter.label_count not in (None, config.num_labels):
                config.num_labels = adapter.label_count
        return config

    def _load_tokenizer(self) -> PreTrainedTokenizerBase:
        """Load the adapter's tokenizer if it has one, and otherwise the model's."""
        has_tokenizer = self._adapter and self._adapter.has_file("tokenizer_config.json")
        location = self._location if has_tokenizer else self._base
        tokenizer: PreTrainedTokenizerBase = self._load_pretrained(
            AutoTokenizer, location, config=self.config
        )
        if tokenizer.chat_template is None:
            tokenizer.chat_template = load_processor_template(location.name, location.commit)
        return tokenizer

    def _load_pretrained(self, auto_class: Any, location: ModelLocation, **options: Any) -> Any:
        return auto_class.from_pretrained(
            location.name,
            revision=location.commit,
            trust_remote_code=self._trust_remote_code,
            **options,
        )

    def _get_model_options(self) -> dict[str, Any]:
        if self.is_classifier:
            return {"id2label": self.config.id2label}
        if self.config.model_type == "gemma3n" and not self._is_modified:
            # Its vision tower needs timm and Pillow, and text never reaches it.
            text_config = self.config.get_text_config()
            return {"config": text_config, "key_mapping": {r"^model\.language_model": "model"}}
        return {}

    def get_auto_class(self) -> Any:
        """Return the transformers class that builds this model from its config."""
        if self.is_classifier:
            return AutoModelForSequenceClassification
        if type(self.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            # A causal class omits the vision tower, but its layers have other names.
            adapter_keys = self._adapter.tensor_shapes if self._adapter else ()
            if type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING or any(
                "language_model" in key for key in adapter_keys
            ):
                return AutoModelForImageTextToText
        return AutoModelForCausalLM

    @cached_property
    def generation_config(self) -> GenerationConfig:
        # Only a file that does not exist is optional: a failed download would change stop tokens.
        options = {"_raise_exceptions_for_missing_entries": False}
        with catch_load_errors(self.name):
            for location in dict.fromkeys([self._location, self._base]):
                name, commit = location.name, location.commit
                if cached_file(name, "generation_config.json", revision=commit, **options):
                    return GenerationConfig.from_pretrained(name, revision=commit or "main")
        return GenerationConfig.from_model_config(self.config)

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """The EOS token ids. All other generation settings, such as penalties, are ignored."""
        eos_ids = self.generation_config.eos_token_id
        ids = [*(eos_ids if isinstance(eos_ids, list) else [eos_ids]), self.tokenizer.eos_token_id]
        return frozenset(token for token in ids if isinstance(token, int))

    def set_precision(self, precision: str) -> None:
        """Convert loaded weights where that loses nothing; otherwise unload them."""
        if precision != self.precision and "model" in vars(self):
            if precision == MIXED and self._has_stored_dtype:
                convert_to_mixed(self.model)
            else:
                del self.model
                gc.collect()
                torch.cuda.empty_cache()
        self.precision = precision

    @property
    def _has_stored_dtype(self) -> bool:
        """Whether weights load as they are stored, to be upcast one block at a time."""
        if get_quantization_settings(self.config):
            return False  # Converting its tensors would round the scales, or change packed values.
        needs_less_memory = self.device.type == "cuda" or self.reduced_precision is not None
        return self.precision == MIXED or (self.precision == FLOAT32 and needs_less_memory)

    @cached_property
    def model(self) -> PreTrainedModel:
        return self._load_packed_model()

    def load_first_layers(self, layer_count: int) -> PreTrainedModel:
        """Return the result of `truncate_model`, and read no other weights where possible."""
        # An adapter or a quantizer expects every module that its files name.
        if "model" in vars(self) or self.is_shared or self._is_modified:
            return truncate_model(self.model, layer_count)
        with skip_later_layers(self.config, layer_count):
            model = self._load_packed_model()
        return truncate_model(model, layer_count)

    @property
    def _is_modified(self) -> bool:
        return bool(self._adapter or get_quantization_settings(self.config))

    def _load_packed_model(self) -> PreTrainedModel:
        model = self.load_unpacked_model()
        # Adapter layers may read their base layer's weight, which packing removes.
        can_pack = not (self._adapter or self._has_stored_dtype or self.is_classifier)
        if can_pack and supports_prefix_cache(self.config):
            pack_weights(model.base_model)
        if self.precision == MIXED and self._has_stored_dtype:
            convert_to_mixed(model)
        return model

    def load_unpacked_model(self) -> PreTrainedModel:
        """Load the model with its weights in transformers' own layout."""
        with (
            catch_load_errors(self.name),
            disable_weight_mmap(),
            hide_quantizer_progress(self.config),
        ):
            adapter_keys = self._adapter.tensor_shapes.keys() if self._adapter else set()
            model_and_info: Any = self.get_auto_class().from_pretrained(
                self._base.name,
                revision=self._base.commit,
                trust_remote_code=self._trust_remote_code,
                dtype="auto" if self._has_stored_dtype else get_residual_dtype(self.precision),
                **build_device_map_options(self.device),
                use_safetensors=True,
                output_loading_info=True,
                **self._get_model_options(),
            )
        model: PreTrainedModel = model_and_info[0]
        if missing_keys := sorted(set(model_and_info[1]["missing_keys"]) - adapter_keys):
            raise InputError(
                f"{self.name!r} has no weights for {format_values(missing_keys, 3)}, "
                "which would be randomly initialized. Use a complete checkpoint."
            )
        if self.device.type != "cuda":
            model.to(self.device)
        elif any(weight.is_meta for weight in model.parameters()):
            raise ResourceError(
                f"The model {self.name!r} does not fit in the free memory of the GPUs. Free some "
                "memory, or use more GPUs or --device cpu."
            )
        if self._has_stored_dtype:
            restore_float32_buffers(model)
        with catch_load_errors(self.name):
            decompress_weights(model)
            if self._adapter:
                self._adapter.attach(model)
        return model


class LoadedCheckpoint(Checkpoint):
    """A model and tokenizer that the caller loaded. They are not modified.

    Compressed weights are decompressed, as the model's own first forward pass would do.
    """

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        model = unwrap_peft_model(model)
        self.name = model.name_or_path or type(model).__name__
        self.is_classifier = _has_classifier_head(self.name, [type(model).__name__])
        check_quantization(self.name, model.config)
        decompress_weights(model)
        self.device, self.precision = model.device, str(model.dtype).removeprefix("torch.")
        self.reduced_precision = choose_reduced_precision(self.precision, self.device.type)
        self.can_fall_back = False
        self.config, self.tokenizer = model.config, tokenizer
        if not self.is_classifier:
            _check_generation_head(self.name, model)
            self.generation_config = model.generation_config
        self.model = model
        # Hash the weights, not the name: they may have been trained or edited since loading.
        self.revision = self.cache_revision = f"weights:{compute_model_digest(model, tokenizer)}"
        if has_custom_hooks(model):
            # A hook's state cannot be hashed, so no other call may reuse these outputs.
            self.cache_revision += f"+hooks:{secrets.token_hex()}"
        self.self_check_results = get_self_check_results(model, self.cache_revision)

    def load_unpacked_model(self) -> PreTrainedModel:
        return self.model

    def set_precision(self, precision: str) -> None:
        self.precision = precision


def _has_classifier_head(name: str, architectures: Iterable[str]) -> bool:
    """Return True for a sequence classifier, and raise `InputError` for any other task head.

    With tied embeddings, such a model would load as a language model and lose its head.
    """
    for architecture in architectures:
        if architecture.endswith(_CLASSIFIER_SUFFIX):
            return True
        if any(head in architecture for head in _TASK_HEADS):
            raise InputError(
                f"{name!r} is a {architecture}, which is neither a causal language model nor a "
                "sequence classifier. Save its scores in a table and run `yeasayer analyze` on it."
            )
    return False


def _check_generation_head(name: str, model: PreTrainedModel) -> None:
    if not model.can_generate() or not _is_left_to_right(model.config):
        raise _build_not_causal_error(name, model.config)


def _is_left_to_right(config: PreTrainedConfig) -> bool:
    return not (config.is_encoder_decoder or has_bidirectional_attention(config))


def _build_not_causal_error(name: str, config: PreTrainedConfig) -> InputError:
    return InputError(
        f"{name!r} is a {config.model_type} model, not a causal language model. Use a model that "
        "generates text from left to right, or a sequence classifier."
    )
