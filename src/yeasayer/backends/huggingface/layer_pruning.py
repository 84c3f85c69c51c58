"""Skip the end of a forward pass for tokens whose outputs are not needed.

After the last layer that writes to a cache, a token no longer affects any other. That leaves the
last MLP in most models, and also all layers that reuse earlier keys and values in Gemma 3n and 4.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from yeasayer.backends.huggingface.architecture import (
    find_feed_forward_modules,
    get_decoder_layers,
    is_kv_shared_layer,
)
from yeasayer.backends.huggingface.attention import PackedBatch
from yeasayer.backends.huggingface.linears import override_forward


@contextmanager
def skip_unused_tokens(
    model: PreTrainedModel, batch: PackedBatch, token_indices: list[int]
) -> Iterator[None]:
    """Compute the final hidden states only at `token_indices`. The other rows are arbitrary."""
    if len(token_indices) == batch.position_ids.shape[1]:
        yield
        return
    layers = [*get_decoder_layers(model)]
    shared_layers = [layer for layer in layers if is_kv_shared_layer(layer)]
    modules = [*find_feed_forward_modules(layers[-1 - len(shared_layers)]), *shared_layers]
    selected_batch = batch.select_tokens(token_indices) if shared_layers else batch
    indices = torch.tensor(token_indices, device=model.device)

    def select_tokens(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(select_tokens, argument))
        # Hidden states, per-layer inputs and rotary embeddings all end in (1, tokens, size).
        is_per_token = isinstance(argument, Tensor) and argument.ndim >= 3
        return argument.index_select(-2, indices.to(argument.device)) if is_per_token else argument

    def run_selected_tokens(
        forward: Callable[..., Tensor], hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        kwargs = {name: select_tokens(value) for name, value in kwargs.items()}
        with selected_batch.set_forward_context():
            outputs = forward(*select_tokens((hidden_states, *args)), **kwargs)
        zeros = outputs.new_zeros(hidden_states.shape)
        return zeros.index_copy_(-2, indices.to(outputs.device), outputs)

    with ExitStack() as stack:
        for module in modules:
            forward = partial(run_selected_tokens, module.forward)
            stack.enter_context(override_forward(module, forward))
        yield
