"""Attention over a packed batch of many sequences, with a KV cache of shared prefixes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from yeasayer.backends.huggingface.architecture import find_kv_source, is_kv_shared_layer
from yeasayer.backends.huggingface.attention_kernels import (
    AttentionOptions,
    ScheduledChunk,
    locate_queries,
)
from yeasayer.backends.huggingface.attention_plan import (
    get_common_prefix_length,
    plan_attention,
)
from yeasayer.core.arrays import Ints

PACKED_ATTENTION = "yeasayer_packed"
# cuDNN is excluded: it recompiles for each shape, and every packed batch has a different shape.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True, slots=True)
class RetainedPrefix:
    """The entries of a `KVCache` for `token_ids`, in position order, for use in a later cache."""

    token_ids: Sequence[int]
    layer_entries: dict[nn.Module, Tensor]


class KVCache:
    """Each layer's keys and values, with shape (capacity, 2, KV heads, head size)."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._layer_caches: dict[nn.Module, Tensor] = {}

    def update(self, layer: nn.Module, slot_mapping: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Store `key` and `value` at `slot_mapping`, and return the whole cache of `layer`."""
        if is_kv_shared_layer(layer):
            return self._layer_caches[find_kv_source(layer, self._layer_caches)].to(key.device)
        entries = torch.stack([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1)
        if layer not in self._layer_caches:
            self._layer_caches[layer] = entries.new_empty(self.capacity, *entries.shape[1:])
        return self._layer_caches[layer].index_copy_(0, slot_mapping.to(key.device), entries)

    def extract_prefix(self, token_ids: Sequence[int], slot_mapping: Ints) -> RetainedPrefix:
        """Move out the entries of `token_ids`. Freeing each layer in turn limits peak memory."""
        slots, layer_entries = torch.from_numpy(slot_mapping[: len(token_ids)]), {}
        while self._layer_caches:
            layer, layer_cache = self._layer_caches.popitem()
            layer_entries[layer] = layer_cache.index_select(0, slots.to(layer_cache.device))
        return RetainedPrefix(token_ids, layer_entries)

    def load_prefix(self, prefix: RetainedPrefix, token_ids: Sequence[int]) -> int:
        """Move the part of `prefix` that starts `token_ids` to slots 0 to n - 1, and return n."""
        length = get_common_prefix_length(prefix.token_ids, token_ids)
        while prefix.layer_entries:
            layer, entries = prefix.layer_entries.popitem()
            self._layer_caches[layer] = entries.new_empty(self.capacity, *entries.shape[1:])
            self._layer_caches[layer][:length] = entries[:length]
        return length


class PackedBatch:
    """The tokens of one forward pass, with each token's position and KV cache slot.

    Attributes:
        position_ids: Each token's position in its sequence, with shape (1, tokens).
        slot_mapping: Each token's KV cache slot.
        head_hooks: Called with a layer's index and its (1, tokens, heads * head size) attention
            output, which they may edit in place.
    """

    def __init__(
        self,
        chunks: Sequence[ScheduledChunk],
        kv_cache: KVCache,
        max_block_size: int,
        device: torch.device,
    ) -> None:
        chunk_indices, positions = locate_queries(chunks)
        slot_mapping = np.concatenate([chunk.slot_mapping[chunk.start :] for chunk in chunks])
        self.position_ids = torch.from_numpy(positions).to(device)[None]
        self.head_hooks: list[Callable[[int, Tensor], None]] = []
        self.slot_mapping = torch.from_numpy(slot_mapping).to(device)
        self.kv_cache = kv_cache
        self._chunks, self._chunk_indices = chunks, chunk_indices
        self._positions, self._max_block_size = positions, max_block_size
        self._layer_index = 0
        # The layers of a model may be on several devices.
        self._get_calls = cache(partial(plan_attention, chunks, max_block_size))

    def select_tokens(self, indices: Sequence[int]) -> PackedBatch:
        """Return a batch of only the tokens at `indices`, with the same cache."""
        chunks = []
        for index in indices:
            chunk, start = self._chunks[self._chunk_indices[index]], int(self._positions[index])
            chunks.append(ScheduledChunk(chunk.slot_mapping[: start + 1], start))
        return PackedBatch(chunks, self.kv_cache, self._max_block_size, self.position_ids.device)

    @contextmanager
    def set_forward_context(self) -> Iterator[None]:
        """Route the calls of `PACKED_ATTENTION` to this batch."""
        token = _CURRENT_BATCH.set(self)
        try:
            with sdpa_kernel(_SDPA_BACKENDS):
                yield
        finally:
            _CURRENT_BATCH.reset(token)

    def compute_attention(
        self,
        layer: nn.Module,
        query: Tensor,  # (1, heads, tokens, head size)
        key: Tensor,  # (1, KV heads, tokens, head size)
        value: Tensor,
        scale: float,
        sliding_window: int | None,
        softcap: float | None,
    ) -> Tensor:
        """Update the KV cache, and return the (1, tokens, heads, head size) attention output."""
        layer_cache = self.kv_cache.update(layer, self.slot_mapping, key, value)
        options = AttentionOptions(scale, sliding_window, softcap)
        calls = self._get_calls(layer_cache.device, layer_cache.dtype)
        grouped_query = query[0].transpose(0, 1).unflatten(1, (layer_cache.shape[2], -1))
        queries = grouped_query.split([call.query_count for call in calls])
        outputs = [
            call.compute_output(call_query, layer_cache, options)
            for call, call_query in zip(calls, queries, strict=True)
        ]
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0].contiguous()
        attention_output = output.flatten(1, 2)[None]
        for hook in self.head_hooks:
            hook(self._layer_index, attention_output.flatten(2))
        self._layer_index += 1
        return attention_output


_CURRENT_BATCH: ContextVar[PackedBatch] = ContextVar("packed_batch")


def _compute_packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # In mixed precision, rotary embeddings and norms return float32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    batch = _CURRENT_BATCH.get()
    return batch.compute_attention(module, query, key, value, scale, sliding_window, softcap), None


AttentionInterface.register(PACKED_ATTENTION, _compute_packed_attention)
