"""Run the convolution, gated DeltaNet and Mamba-2 layers of a hybrid model on a packed batch.

In transformers, such a mixer moves information between tokens only through a few module-level
functions. Its own `forward` runs here, with those names bound to the functions below.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from yeasayer.backends.huggingface.architecture import find_recurrent_mixers
from yeasayer.backends.huggingface.linears import override_forward
from yeasayer.backends.huggingface.recurrent_state import RecurrentBatch

_L2_NORM_EPSILON = 1e-6


@contextmanager
def use_packed_mixers(model: PreTrainedModel, batch: RecurrentBatch) -> Iterator[None]:
    """Make the recurrent mixers of `model` follow `batch`. Other models are not affected."""
    with ExitStack() as stack:
        for mixer in find_recurrent_mixers(model):
            original = inspect.unwrap(type(mixer).forward)
            replacements = {
                "causal_conv1d_forward": partial(_run_convolution, batch),
                "torch_chunk_gated_delta_rule": partial(_run_delta_rule, batch, mixer),
                "mamba2_scan_forward": partial(_run_mamba2_scan, batch),
            }
            forward = FunctionType(
                original.__code__,
                original.__globals__ | replacements,
                argdefs=original.__defaults__,
                closure=original.__closure__,
            )
            stack.enter_context(override_forward(mixer, partial(forward, mixer)))
        yield


def _run_convolution(
    batch: RecurrentBatch,
    convolution: nn.Conv1d,
    hidden_states: Tensor,  # (1, channels, tokens)
    *_: Any,
    activation: str | None = None,
    **__: Any,
) -> Tensor:
    inputs, weight = hidden_states[0].T.float(), convolution.weight[:, 0].float()
    zero_state = inputs.new_zeros(weight.shape[1] - 1, len(weight))
    recurrence = partial(batch.forest.convolve, inputs, weight)
    outputs = batch.run_recurrence(convolution, zero_state, recurrence)
    if convolution.bias is not None:
        outputs += convolution.bias
    if activation is not None:
        outputs = ACT2FN[activation](outputs)
    return outputs.to(hidden_states.dtype).T[None]


def _run_delta_rule(
    batch: RecurrentBatch,
    mixer: nn.Module,
    query: Tensor,  # (1, tokens, key heads, key size)
    key: Tensor,
    value: Tensor,  # (1, tokens, heads, value size)
    *,
    g: Tensor,
    beta: Tensor,
    **_: Any,
) -> tuple[Tensor, None]:
    queries, keys = _normalize(query[0], query.shape[-1] ** -0.5), _normalize(key[0], 1.0)
    outputs = _run_scan(
        batch, mixer, queries, keys, value[0].float(), g[0].float(), beta[0].float()
    )
    return outputs.to(value.dtype)[None], None


def _run_mamba2_scan(
    batch: RecurrentBatch,
    mixer: Any,
    hidden_states: Tensor,  # (1, tokens, heads * head size)
    key: Tensor,  # B in the paper: (1, tokens, groups * state size)
    query: Tensor,  # C in the paper
    time_step: Tensor,  # (1, tokens, heads)
    *_: Any,
    **__: Any,
) -> Tensor:
    queries, keys = (
        tensor[0].float().reshape(-1, mixer.n_groups, mixer.ssm_state_size)
        for tensor in (query, key)
    )
    inputs = hidden_states[0].float().reshape(-1, mixer.num_heads, mixer.head_dim)
    steps = nn.functional.softplus(time_step[0].float() + mixer.dt_bias).clamp(
        *mixer.time_step_limit
    )
    log_decay = -mixer.A_log.float().exp() * steps
    outputs = _run_scan(batch, mixer, queries, keys, inputs * steps[..., None], log_decay, None)
    return outputs.addcmul_(inputs, mixer.D[:, None]).flatten(1)[None]


def _run_scan(
    batch: RecurrentBatch,
    mixer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
) -> Tensor:
    zero_state = value.new_zeros(()).expand(value.shape[1], key.shape[2], value.shape[2])
    recurrence = partial(batch.forest.scan, query, key, value, log_decay, beta)
    return batch.run_recurrence(mixer, zero_state, recurrence)


def _normalize(vectors: Tensor, scale: float) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True, dtype=torch.float32)
    return vectors * (scale * torch.rsqrt(norms.square() + _L2_NORM_EPSILON))
