"""The `Backend` for a sequence classifier, whose scores come from its own head."""

import hashlib
import json
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, groupby
from typing import Any, cast

import numpy as np
import torch
from pydantic import JsonValue
from torch import Tensor
from transformers import MODEL_FOR_MASKED_LM_MAPPING, PreTrainedConfig

from yeasayer.backends.huggingface.architecture import get_hidden_state_shape, get_max_model_length
from yeasayer.backends.huggingface.arithmetic import PrecisionPolicy
from yeasayer.backends.huggingface.cache_key import CACHE_KEY_VERSION
from yeasayer.backends.huggingface.checkpoint import Checkpoint
from yeasayer.backends.huggingface.classifier_inputs import (
    ClassifierEncoder,
    ModelInputs,
    find_label_indices,
    get_labels,
)
from yeasayer.backends.huggingface.memory import catch_out_of_memory, trim_heap_periodically
from yeasayer.backends.huggingface.model_runner import (
    catch_forward_errors,
    get_model_lock,
    patch_model,
)
from yeasayer.backends.huggingface.quantization import has_quantized_activations
from yeasayer.backends.template_options import TemplateOptions
from yeasayer.core.arrays import Floats
from yeasayer.core.classifiers import CLASSIFIER_LABELS
from yeasayer.core.errors import InputError
from yeasayer.core.layers import parse_layer_selection
from yeasayer.core.outputs import LAST_INPUT, LAYERS, MEAN, PreparedRequest, RequestOutput
from yeasayer.core.precision import FLOAT32, PRECISION_CHECK, PrecisionCheck
from yeasayer.core.request import Request
from yeasayer.core.task import Task

_MAX_BATCH_TOKENS = 2048
_FLOAT32_BYTES = 4


@dataclass(frozen=True, slots=True, kw_only=True)
class ClassifierPreparedRequest(PreparedRequest):
    inputs: ModelInputs
    label_indices: list[int]
    layers: tuple[int, ...]


class HuggingFaceClassifier:
    """Runs requests on a classifier `checkpoint`, in batches of equal length with no padding."""

    supports_hidden_states = True

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        format: str = "auto",
        template: TemplateOptions = TemplateOptions(),
    ) -> None:
        if format == "chat" or template:
            raise InputError(
                "--format chat, --chat-template and --template-arg cannot be used with the "
                f"sequence classifier {checkpoint.name!r}. Write its format in --prompt-file."
            )
        self.checkpoint = checkpoint
        self.reduced_precision = checkpoint.reduced_precision
        self.can_fall_back = checkpoint.can_fall_back
        self._labels = get_labels(checkpoint.name, checkpoint.config)
        self._encoder = ClassifierEncoder(checkpoint.tokenizer)
        self._precision_check: PrecisionCheck | None = None
        self._max_length = get_max_model_length(checkpoint.config) or np.inf
        if _is_encoder(checkpoint.config):
            # RoBERTa's position embeddings have two more rows than it can use.
            self._max_length = min(self._max_length, checkpoint.tokenizer.model_max_length)

    def adapt_task(self, task: Task) -> Task:
        if task.kind == "custom":
            return task
        if task.context is not None:
            separator = self._encoder.separator or " "
            context, candidate = f"{{{task.context}}}", f"{{{task.candidate}}}"
            raise InputError(
                f"The classifier {self.checkpoint.name!r} needs its two texts in the order that "
                f"it was trained on. Pass --prompt {candidate + separator + context!r} or "
                f"--prompt {context + separator + candidate!r}."
            )
        prompt = replace(task.prompt, template=f"{{{task.candidate}}}", cue="")
        return replace(task, prompt=prompt, kind="custom")

    def set_precision(self, precision: str, check: PrecisionCheck | None = None) -> None:
        self.checkpoint.set_precision(precision)
        self._precision_check = check

    def get_metadata(self, request: Request) -> dict[str, JsonValue]:
        checkpoint, check = self.checkpoint, self._precision_check
        return {
            "revision": checkpoint.revision,
            "precision": checkpoint.precision,
            **({PRECISION_CHECK: check.model_dump()} if check else {}),
            "model": checkpoint.name,
            "device": checkpoint.device.type,
            "format": "completion",
            CLASSIFIER_LABELS: [*self._labels],
            **self._encoder.get_input_metadata(request),
        }

    def prepare_requests(self, requests: Sequence[Request]) -> list[PreparedRequest]:
        return [
            self._prepare_request(request, self._encoder.encode(request)) for request in requests
        ]

    def run_requests(
        self, prepared_requests: Sequence[PreparedRequest]
    ) -> Generator[list[tuple[PreparedRequest, RequestOutput]]]:
        requests = cast(Sequence[ClassifierPreparedRequest], prepared_requests)
        for batch in trim_heap_periodically(self._split_batches(requests)):
            with catch_out_of_memory(self.checkpoint.device):
                outputs = self._run_batch(batch, self.checkpoint.precision)
            yield [*zip(batch, outputs, strict=True)]

    def _prepare_request(self, request: Request, inputs: ModelInputs) -> PreparedRequest:
        checkpoint, token_count = self.checkpoint, len(inputs["input_ids"])
        label_indices = find_label_indices(self._labels, request.answers)
        layer_count, hidden_size = get_hidden_state_shape(checkpoint.config)
        layers = parse_layer_selection(request.layers, layer_count - 1) if request.layers else ()
        fields = [CACHE_KEY_VERSION, "classifier", checkpoint.cache_revision, checkpoint.precision]
        label_order = label_indices[0] if request.answers.is_binary else label_indices
        fields += [inputs, label_order, request.states, layers, *request.captures]
        position_count = request.states + (MEAN in request.captures)
        failure = None
        if not token_count:
            failure = f"The prompt of trial {request.name!r} has no tokens."
        elif token_count > self._max_length:
            failure = (
                f"Trial {request.name!r} has {token_count:,} tokens; the classifier's context "
                f"length is {self._max_length:,}. Truncate it as in production, or remove it."
            )
        return ClassifierPreparedRequest(
            request,
            hashlib.sha256(json.dumps(fields).encode()).hexdigest(),
            token_count,
            position_count * _FLOAT32_BYTES * (len(layers) or layer_count) * hidden_size,
            failure,
            inputs=inputs,
            label_indices=label_indices,
            layers=layers,
        )

    def _split_batches(
        self, requests: Sequence[ClassifierPreparedRequest]
    ) -> Iterator[tuple[ClassifierPreparedRequest, ...]]:
        # transformers rejects a decoder's batch without a padding token, even if none is needed.
        can_batch = _get_pad_token_id(self.checkpoint.config) is not None
        # BART also requires the same number of separators in each row.
        can_batch &= not self.checkpoint.config.is_encoder_decoder
        can_batch &= not has_quantized_activations(self.checkpoint.config)
        for (length, _), group in groupby(sorted(requests, key=_get_batch_key), _get_batch_key):
            batch_size = max(1, _MAX_BATCH_TOKENS // length) if can_batch else 1
            yield from batched(group, batch_size, strict=False)

    def _run_batch(
        self, batch: Sequence[ClassifierPreparedRequest], precision: str
    ) -> list[RequestOutput]:
        """Return the outputs of `batch`, which is repeated in float32 after an overflow."""
        model = self.checkpoint.model
        inputs = {
            name: torch.tensor([prepared.inputs[name] for prepared in batch], device=model.device)
            for name in batch[0].inputs
        }
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        has_states = any(prepared.request.states for prepared in batch)
        with (
            get_model_lock(model),
            patch_model(model, PrecisionPolicy(model, precision)),
            catch_forward_errors(model),
        ):
            model_output = model(**inputs, output_hidden_states=has_states)
            states = (
                _pool_states(model_output, inputs["input_ids"], model.config) if has_states else {}
            )
        logits = model_output.logits.cpu().double()
        if not logits.isfinite().all():
            if precision == FLOAT32:
                raise InputError(
                    f"The logits of {self.checkpoint.name!r} are not finite, even in float32. "
                    "Check its weights."
                )
            return [replace(output, overflowed=True) for output in self._run_batch(batch, FLOAT32)]
        logprobs = torch.nn.functional.pad(logits, (0, int(logits.shape[1] == 1))).log_softmax(
            dim=-1
        )
        outputs = []
        for row, prepared in enumerate(batch):
            arrays = {}
            if prepared.request.states:
                for position in (LAST_INPUT, *prepared.request.captures):
                    arrays[position] = states[position][row, [*prepared.layers] or slice(None)]
                if prepared.layers:
                    arrays[LAYERS] = np.array([prepared.layers], dtype=np.float32)
            values = logprobs[row, prepared.label_indices].tolist()
            outputs.append(RequestOutput(arrays=arrays).replace_scores(values))
        return outputs


def _get_batch_key(prepared: ClassifierPreparedRequest) -> tuple[int, list[str]]:
    return prepared.token_count, [*prepared.inputs]


def _is_encoder(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder


def _get_pad_token_id(config: PreTrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "pad_token_id", None)


def _pool_states(
    model_output: Any, input_ids: Tensor, config: PreTrainedConfig
) -> dict[str, Floats]:
    """Return (batch, layers, hidden size) states by position. The head reads `LAST_INPUT`."""
    layer_states = model_output.get("decoder_hidden_states") or model_output.hidden_states
    mean_states = [states.float().mean(dim=1) for states in layer_states]
    if getattr(config, "classifier_pooling", None) == "mean":
        pooled_states = mean_states
    elif _is_encoder(config):
        pooled_states = [states[:, 0] for states in layer_states]
    else:
        positions = torch.arange(input_ids.shape[1]).expand_as(input_ids)
        if (pad_token_id := _get_pad_token_id(config)) is not None:
            positions = positions * (input_ids.cpu() != pad_token_id)
        rows, columns = torch.arange(len(input_ids)), positions.amax(dim=1)
        pooled_states = [states[rows, columns] for states in layer_states]
    return {
        position: torch.stack([states.float().cpu() for states in layers], dim=1).numpy()
        for position, layers in ((LAST_INPUT, pooled_states), (MEAN, mean_states))
    }
