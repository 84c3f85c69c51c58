"""Apply steering edits to a packed batch, and compute the layers below each edit only once."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Conv1D, PreTrainedConfig, PreTrainedModel

from yeasayer.backends.huggingface.architecture import (
    find_feed_forward_modules,
    get_active_stream_index,
    get_decoder_layers,
    get_head_shape,
    get_hidden_state_shape,
)
from yeasayer.backends.huggingface.attention import PackedBatch
from yeasayer.backends.huggingface.attention_kernels import ScheduledChunk
from yeasayer.backends.huggingface.linears import override_forward
from yeasayer.backends.huggingface.sequence import TokenizedRequest
from yeasayer.core.errors import InputError
from yeasayer.core.steering import ActivationEdit, Steering


def require_head_shape(config: PreTrainedConfig) -> tuple[int, int]:
    """Return `get_head_shape(config)`, or raise `InputError` if it is None."""
    if (shape := get_head_shape(config)) is None:
        raise InputError(
            f"Cannot capture or steer the attention heads of a {config.model_type!r} model: its "
            "layers do not all have their own attention with the same head size. Steer hidden "
            "states instead, or use another model type, such as Llama, Qwen3 or Gemma 3."
        )
    return shape


def check_steering(steering: Steering, config: PreTrainedConfig) -> None:
    """Raise `InputError` if an edit's layer or vector size does not match the model."""
    for edit in steering.edits:
        layer_count, size = get_hidden_state_shape(config)
        if edit.site == "heads":
            layer_count, size = layer_count - 1, math.prod(require_head_shape(config))
        if not 0 <= edit.layer < layer_count:
            raise InputError(
                f"Cannot edit {edit.site!r} at layer {edit.layer}: the layer must be in the range "
                f"0 to {layer_count - 1}."
            )
        for vector in (edit.write, edit.read):
            if vector is not None and vector.shape != (size,):
                raise InputError(
                    f"Cannot edit {edit.site!r} at layer {edit.layer} with a vector of shape "
                    f"{vector.shape}: the shape must be {(size,)}."
                )


class SteeringHooks:
    """The edits of one packed batch. They apply from each prompt's last token onward."""

    def __init__(
        self, requests: Sequence[TokenizedRequest], chunks: Sequence[ScheduledChunk]
    ) -> None:
        steered_rows: defaultdict[Steering, list[int]] = defaultdict(list)
        # For each row, the first row that has the same hidden state until an edit applies.
        self._canonical_rows = np.arange(sum(chunk.token_count for chunk in chunks))
        first_rows: dict[bytes, int] = {}
        end = 0
        for tokenized, chunk in zip(requests, chunks, strict=True):
            start, end = end, end + chunk.token_count
            last_prompt_row = start + len(tokenized.prompt) - 1 - chunk.start
            if tokenized.request.steering is not None:
                steered_rows[tokenized.request.steering] += range(max(start, last_prompt_row), end)
                if start <= last_prompt_row < end:
                    first_row = first_rows.setdefault(tokenized.prompt.tobytes(), last_prompt_row)
                    self._canonical_rows[last_prompt_row] = first_row
        self._edits: defaultdict[tuple[str, int], list[tuple[ActivationEdit, list[int]]]] = (
            defaultdict(list)
        )
        self._first_edit_layers = np.full(len(self._canonical_rows), np.inf)
        for steering, rows in steered_rows.items():
            for edit in steering.edits:
                self._edits[edit.site, edit.layer].append((edit, rows))
                self._first_edit_layers[rows] = np.minimum(
                    self._first_edit_layers[rows], edit.layer
                )

    @contextmanager
    def install(self, model: PreTrainedModel, batch: PackedBatch) -> Iterator[None]:
        with ExitStack() as stack:
            if self._edits:
                layers = get_decoder_layers(model)
                batch.head_hooks.append(partial(self._apply_edits, "heads"))
                stream_index = get_active_stream_index(model.config)
                for index, layer in enumerate(layers):
                    hook = self._make_hook(index, stream_index)
                    stack.enter_context(layer.register_forward_pre_hook(hook))
                final_hook = self._make_hook(len(layers), None)
                stack.enter_context(model.base_model.register_forward_hook(final_hook))
                for index, layer in enumerate(layers):
                    self._deduplicate_rows(index, layer, stack)
            yield

    def _make_hook(self, layer_index: int, stream_index: int | None) -> Callable[..., None]:
        def edit_states(_: nn.Module, *inputs_and_outputs: Any) -> None:
            states = inputs_and_outputs[-1][0]
            active_states = states if stream_index is None else states[stream_index]
            self._apply_edits("state", layer_index, active_states)

        return edit_states

    def _apply_edits(self, site: str, layer_index: int, activations: Tensor) -> None:
        """Edit `activations`, of shape (1, tokens, size), in place."""
        to_tensor = partial(torch.tensor, dtype=torch.float32, device=activations.device)
        for edit, rows in self._edits.get((site, layer_index), ()):
            original = activations[0, rows].float()
            projection = 0 if edit.read is None else (original @ to_tensor(edit.read))[:, None]
            edited = original + to_tensor(edit.write) * (edit.bias + projection)
            activations[0, rows] = edited.to(activations.dtype)

    def _deduplicate_rows(self, layer_index: int, layer: nn.Module, stack: ExitStack) -> None:
        """Project only one of the rows that have the same prompt and no edit up to this layer."""
        row_count = len(self._canonical_rows)
        is_unedited = self._first_edit_layers > layer_index
        row_ids = np.where(is_unedited, self._canonical_rows, row_count + np.arange(row_count))
        _, *indices = np.unique(row_ids, return_index=True, return_inverse=True)
        unique_rows, inverse_rows = map(torch.from_numpy, indices)
        if len(unique_rows) == row_count:
            return

        def run_unique_rows(forward: Callable[[Tensor], Tensor], hidden_states: Tensor) -> Tensor:
            # Routers take flattened tokens, and `skip_unused_tokens` passes only some of them.
            if hidden_states.shape[:-1] != (1, row_count):
                return forward(hidden_states)
            return forward(hidden_states[:, unique_rows])[:, inverse_rows]

        feed_forwards = find_feed_forward_modules(layer)
        for module in layer.modules():
            if module in feed_forwards or isinstance(module, nn.Linear | Conv1D):
                forward = partial(run_unique_rows, module.forward)
                stack.enter_context(override_forward(module, forward))
