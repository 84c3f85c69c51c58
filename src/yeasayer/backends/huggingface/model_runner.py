"""Run one forward pass on a packed or a static batch."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from yeasayer.backends.huggingface.architecture import (
    get_active_stream_index,
    get_decoder_layers,
    get_hidden_state_shape,
    has_attention_softcap,
    pool_layer_states,
)
from yeasayer.backends.huggingface.arithmetic import (
    PrecisionPolicy,
    get_product_dtype,
    get_residual_dtype,
)
from yeasayer.backends.huggingface.attention import PACKED_ATTENTION, PackedBatch, RetainedPrefix
from yeasayer.backends.huggingface.layer_pruning import skip_unused_tokens
from yeasayer.backends.huggingface.logits_head import LogitsHead
from yeasayer.backends.huggingface.memory import is_out_of_memory
from yeasayer.backends.huggingface.model_files import describe_cause
from yeasayer.backends.huggingface.recurrent_layers import use_packed_mixers
from yeasayer.backends.huggingface.recurrent_state import RecurrentBatch, StateCache
from yeasayer.backends.huggingface.sequence import StepInput, StepOutput
from yeasayer.backends.huggingface.steering_hooks import SteeringHooks
from yeasayer.core.errors import InputError
from yeasayer.core.outputs import HEADS, MEAN

# A forward pass patches the model, which several backends may use concurrently.
_MODEL_LOCKS: WeakKeyDictionary[nn.Module, Lock] = WeakKeyDictionary()


class UnsupportedModelError(InputError):
    """A model's forward pass failed, or returned outputs that cannot be interpreted."""


def get_model_lock(model: PreTrainedModel) -> Lock:
    # A truncated view shares the embedding, but not the modules that contain it.
    return _MODEL_LOCKS.setdefault(model.get_input_embeddings(), Lock())


@contextmanager
def catch_forward_errors(model: PreTrainedModel) -> Iterator[None]:
    """Convert an error in the code of `model`, or in a patch to it, to `UnsupportedModelError`."""
    try:
        yield
    except Exception as error:  # Model code raises every class of exception.
        if is_out_of_memory(error):
            raise
        raise UnsupportedModelError(
            f"Cannot run this {model.config.model_type!r} model on text: {describe_cause(error)}. "
            "Audit it through an inference server, with --server."
        ) from error


@contextmanager
def patch_model(
    model: PreTrainedModel, precision_policy: PrecisionPolicy, attention: str | None = None
) -> Iterator[None]:
    """Apply evaluation mode, the precision, fast kernels and the `attention` implementation.

    By default, attention is the model's own, or eager if a fused kernel would omit its soft cap.
    """
    config = model.config.get_text_config()
    original_attention = config._attn_implementation
    attention = attention or ("eager" if has_attention_softcap(config) else original_attention)
    training_modules = [module for module in model.modules() if module.training]
    try:
        for module in training_modules:
            module.training = False
        if attention != original_attention:
            config._attn_implementation = attention
        with torch.inference_mode(), precision_policy.apply():
            yield
    finally:
        if attention != original_attention:
            config._attn_implementation = original_attention
        for module in training_modules:
            module.training = True


class ModelRunner:
    """Runs `model` in `precision`, and undoes all patches to it after each forward pass.

    Attributes:
        uses_cache: Whether static batches decode from the model's own cache.
        retains_prefix: Whether a call of the scheduler leaves `retained_prefix` for the next one.
            It requires that `model` never changes.
    """

    def __init__(
        self, model: PreTrainedModel, precision: str, *, retains_prefix: bool = False
    ) -> None:
        self.model = model
        self.precision = precision
        self.retains_prefix = retains_prefix
        self.retained_prefix: tuple[RetainedPrefix, StateCache | None] | None = None
        self._lock = get_model_lock(model)
        with self._lock, catch_forward_errors(model):
            self._precision_policy = PrecisionPolicy(model, precision)
            self._head = LogitsHead(model, get_product_dtype(precision))
        self.uses_cache = "cache" in inspect.signature(model.forward).parameters

    def pop_retained_prefix(self) -> tuple[RetainedPrefix, StateCache | None] | None:
        """Remove and return `retained_prefix`, so that concurrent calls never share it."""
        with self._lock:
            prefix, self.retained_prefix = self.retained_prefix, None
        return prefix

    def run_packed_batch(
        self,
        token_ids: Sequence[int],
        batch: PackedBatch,
        recurrent_batch: RecurrentBatch | None,
        steering_hooks: SteeringHooks,
        logits_indices: list[int],
        steps: Sequence[StepInput],
    ) -> list[StepOutput]:
        """Return the output of `steps[i]` at `token_ids[logits_indices[i]]`, for each i."""
        # A chunk in the middle of a long prompt needs no logits, but the kernels require one row.
        output_indices = logits_indices or [0]
        state_indices = [
            index for index, step in zip(logits_indices, steps, strict=True) if step.capture_states
        ]
        mean_indices = [
            index
            for index, step in zip(logits_indices, steps, strict=True)
            if MEAN in step.captures
        ]
        sum_batch = (
            recurrent_batch if recurrent_batch and recurrent_batch.cache.has_running_sums else None
        )
        with (
            self._lock,
            self._patch_model(PACKED_ATTENTION, self._to_tensor(output_indices), len(token_ids)),
            batch.set_forward_context(),
            use_packed_mixers(self.model, recurrent_batch) if recurrent_batch else nullcontext(),
            steering_hooks.install(self.model, batch),
            nullcontext() if sum_batch else skip_unused_tokens(self.model, batch, output_indices),
            self._capture_hidden_states(state_indices) as hidden_states,
            self._capture_hidden_states(mean_indices, sum_batch) as state_sums,
        ):
            head_outputs: list[Tensor] = []
            if any(HEADS in step.captures for step in steps):
                batch.head_hooks.append(
                    lambda _, output: head_outputs.append(output[0, logits_indices].float().cpu())
                )
            model_output = self.model(
                self._to_tensor(token_ids)[None], position_ids=batch.position_ids, use_cache=False
            )
            if not logits_indices:
                return []
            outputs = self._head.compute_outputs(
                steps, model_output.logits[0], hidden_states if state_indices else None
            )
        if mean_indices:
            lengths = batch.position_ids[0, mean_indices, None, None] + 1
            mean_states = iter((state_sums / lengths).cpu().numpy())
        for row, (step, output) in enumerate(zip(steps, outputs, strict=True)):
            if HEADS in step.captures:
                output.arrays[HEADS] = torch.stack([layer[row] for layer in head_outputs]).numpy()
            if MEAN in step.captures:
                output.arrays[MEAN] = next(mean_states)
        return outputs

    def run_static_batch(
        self, token_ids: Sequence[Sequence[int]], steps: Sequence[StepInput], cache: Any = None
    ) -> tuple[list[StepOutput], Any]:
        """Return the output at the last token of each row of `token_ids`, and the model's cache.

        All rows must have the same length, so that no padding is needed.
        """
        input_ids, config = self._to_tensor(token_ids), self.model.config
        batch_size, length = input_ids.shape
        last_indices = torch.arange(1, batch_size + 1, device=input_ids.device) * length - 1
        state_rows = [row for row, step in enumerate(steps) if step.capture_states]
        mean_rows = [row for row, step in enumerate(steps) if MEAN in step.captures]

        def pool_states(rows: list[int], pool: Callable[[Tensor], Tensor]) -> Tensor:
            head_input = head_inputs[0].reshape(batch_size, length, -1)
            layer_states = pool_layer_states(model_output.hidden_states, head_input, config, pool)
            return torch.stack([states[rows].to(input_ids.device) for states in layer_states], 1)

        with (
            self._lock,
            self._patch_model(None, last_indices, input_ids.numel()) as head_inputs,
        ):
            with catch_forward_errors(self.model):
                cache_kwargs = {"cache": cache, "use_cache": True} if self.uses_cache else {}
                model_output = self.model(
                    input_ids, output_hidden_states=bool(state_rows or mean_rows), **cache_kwargs
                )
                hidden_states = pool_states(state_rows, _select_last_token) if state_rows else None
                means = (
                    [*pool_states(mean_rows, _average_tokens).cpu().numpy()] if mean_rows else []
                )
                logits = model_output.logits.view(batch_size, -1)
            outputs = self._head.compute_outputs(steps, logits, hidden_states)
        for row, mean_states in zip(mean_rows, means, strict=True):
            outputs[row].arrays[MEAN] = mean_states
        return outputs, model_output.get("cache") if self.uses_cache else None

    def _to_tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.model.device)

    @contextmanager
    def _patch_model(
        self, attention: str | None, logits_indices: Tensor, token_count: int
    ) -> Iterator[list[Tensor]]:
        """Apply `patch_model`, and yield the list of `LogitsHead.restrict_logits`."""
        with (
            patch_model(self.model, self._precision_policy, attention),
            self._head.restrict_logits(logits_indices, token_count) as head_inputs,
        ):
            yield head_inputs

    @contextmanager
    def _capture_hidden_states(
        self, indices: list[int], sum_batch: RecurrentBatch | None = None
    ) -> Iterator[Tensor]:
        """Yield a (indices, layers, hidden size) buffer that the forward pass fills.

        It receives each decoder layer's input, and then the normalized final hidden state. With
        `sum_batch`, it receives their sums over each token's prefix.
        """
        index_tensor, config = self._to_tensor(indices), self.model.config
        # Preallocated: small long-lived tensors among the activations would fragment the heap.
        layers = get_decoder_layers(self.model)
        shape = len(indices), len(layers) + 1, get_hidden_state_shape(config)[1]
        dtype = torch.float32 if sum_batch else get_residual_dtype(self.precision)
        buffer = index_tensor.new_empty(shape, dtype=dtype)
        layer_indices, stream_index = iter(range(shape[1])), get_active_stream_index(config)

        def store_states(_: nn.Module, *inputs_and_outputs: Any) -> None:
            # The last argument is the inputs of a pre-hook, and the outputs of a forward hook.
            layer_index, states = next(layer_indices), inputs_and_outputs[-1][0]
            states = states[stream_index, 0] if states.ndim == 4 else states[0]
            if sum_batch:
                values = states.float()
                recurrence = partial(sum_batch.forest.compute_running_sums, values)
                states = sum_batch.run_recurrence(
                    layer_index, values.new_zeros(shape[2]), recurrence
                )
            buffer[:, layer_index] = states[index_tensor]

        with ExitStack() as stack:
            if indices or sum_batch:
                for layer in layers:
                    stack.enter_context(layer.register_forward_pre_hook(store_states))
                stack.enter_context(self.model.base_model.register_forward_hook(store_states))
            yield buffer


def _select_last_token(states: Tensor) -> Tensor:
    return states[:, -1]


def _average_tokens(states: Tensor) -> Tensor:
    return states.mean(dim=1, dtype=torch.float32)
