"""Attention of adjacent queries over a KV cache whose slots several sequences share."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from yeasayer.core.arrays import Ints

# CUDA's fused attention copies a mask whose rows are not a multiple of this length.
_KEY_ALIGNMENT = 8


@dataclass(frozen=True, slots=True)
class ScheduledChunk:
    """The tokens of one sequence that a forward pass computes.

    Attributes:
        slot_mapping: The KV cache slot of each position, from 0 to the chunk's last token.
        start: The position of the chunk's first token.
    """

    slot_mapping: Ints
    start: int

    @property
    def token_count(self) -> int:
        return len(self.slot_mapping) - self.start


@dataclass(frozen=True, slots=True)
class AttentionOptions:
    scale: float
    sliding_window: int | None = None
    softcap: float | None = None

    def scale_scores(self, products: Tensor) -> Tensor:
        """Convert query-key `products` to attention scores, in place."""
        if self.softcap is None:
            return products.mul_(self.scale)
        return products.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)


def locate_queries(chunks: Sequence[ScheduledChunk]) -> tuple[Ints, Ints]:
    """Return the chunk index and the position of each token of `chunks`."""
    chunk_indices = np.repeat(np.arange(len(chunks)), [chunk.token_count for chunk in chunks])
    offsets = np.array([len(chunk.slot_mapping) for chunk in chunks]) - np.cumsum(
        [chunk.token_count for chunk in chunks]
    )
    return chunk_indices, np.arange(len(chunk_indices)) + offsets[chunk_indices]


class DenseAttention:
    """One masked attention call on `blocks`, each with only the keys that its queries attend to.

    The cost of one mask over a whole batch would be quadratic in its token count. Blocks are padded
    to the same shape, with copies of their last query and with masked keys.
    """

    def __init__(self, blocks: Sequence[Sequence[ScheduledChunk]], device: torch.device) -> None:
        chunks = [chunk for block in blocks for chunk in block]
        chunk_indices, positions = locate_queries(chunks)
        sizes = np.array([sum(chunk.token_count for chunk in block) for block in blocks])[:, None]
        self.query_count, columns = len(positions), np.arange(sizes.max())
        query_indices = sizes.cumsum(axis=0) - sizes + np.minimum(columns, sizes - 1)

        key_sets = [
            np.unique(np.concatenate([chunk.slot_mapping for chunk in block])) for block in blocks
        ]
        key_count = -(-max(map(len, key_sets)) // _KEY_ALIGNMENT) * _KEY_ALIGNMENT
        slots = np.stack([np.resize(key_set, key_count) for key_set in key_sets])
        # Entry (i, j) is the position in chunk i of its block's key j, if it has that key.
        key_positions = np.full((len(chunks), key_count), np.iinfo(np.int32).max, dtype=np.int32)
        first_rows = accumulate(map(len, blocks), initial=0)
        for block, key_set, first_row in zip(blocks, key_sets, first_rows, strict=False):
            for row, chunk in enumerate(block, first_row):
                key_indices = key_set.searchsorted(chunk.slot_mapping)
                key_positions[row, key_indices] = np.arange(len(key_indices))

        def to_tensor(array: Ints) -> Tensor:
            return torch.from_numpy(array).to(device)

        self._slots, self._key_positions = to_tensor(slots.ravel()), to_tensor(key_positions)
        self._chunk_indices = to_tensor(chunk_indices[query_indices])
        self._query_positions = to_tensor(positions[query_indices].astype(np.int32))
        self._query_indices = to_tensor(query_indices.ravel())
        self._output_indices = to_tensor(np.flatnonzero(columns < sizes))
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def compute_output(
        self, query: Tensor, layer_cache: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Return the output for `query`. Both have shape (queries, KV heads, group, head size)."""
        head_shape, (block_count, block_size) = query.shape[1:], self._chunk_indices.shape
        is_padded = block_count * block_size > self.query_count
        entries = layer_cache.index_select(0, self._slots).unflatten(0, (block_count, -1))
        keys, values = entries.permute(2, 0, 3, 1, 4)  # (blocks, KV heads, keys, head size)
        if is_padded:
            query = query.index_select(0, self._query_indices)
        # The query heads of one KV head become extra rows, so that keys are not repeated.
        rows = query.unflatten(0, (block_count, -1)).transpose(1, 2).flatten(2, 3)
        mask = self._get_mask(options.sliding_window, head_shape[1], query.dtype)
        output: Tensor
        if options.softcap is None:
            output = nn.functional.scaled_dot_product_attention(
                rows, keys, values, mask, scale=options.scale
            )
        else:
            scores = options.scale_scores(rows @ keys.mT).add_(mask)
            output = scores.softmax(dim=-1, dtype=torch.float32).to(values.dtype) @ values
        output = output.unflatten(2, (block_size, -1)).transpose(1, 2).reshape(-1, *head_shape)
        return output.index_select(0, self._output_indices) if is_padded else output

    def _get_mask(self, sliding_window: int | None, group_size: int, dtype: torch.dtype) -> Tensor:
        """Return the additive (blocks, 1, queries * group_size, keys) mask."""
        if (sliding_window, group_size) not in self._masks:
            distance = self._query_positions[..., None] - self._key_positions[self._chunk_indices]
            is_visible = distance >= 0
            if sliding_window is not None:
                is_visible &= distance < sliding_window
            mask = torch.where(is_visible, 0.0, -torch.inf).to(dtype)
            self._masks[sliding_window, group_size] = mask.repeat_interleave(group_size, 1)[:, None]
        return self._masks[sliding_window, group_size]


@dataclass(frozen=True, slots=True)
class _SparseLayout:
    """The keys of each (query, head) row, as rows of the KV cache viewed as (rows, head size).

    Attributes:
        prefix_slots: The slots that every query attends to, which `pattern` omits.
        score_indices: Where each entry of `pattern` is in the flattened (rows, width) scores.
    """

    prefix_slots: Tensor
    pattern: Tensor
    value_rows: Tensor
    score_indices: Tensor
    width: int


class SparseAttention:
    """Decode attention on the CPU in float32, which reads the KV cache in place.

    A decoding sequence has one query and many keys of its own, so copying them costs more than
    attending to them. Only the first `prefix_length` keys, which all `chunks` share, are copied.
    """

    def __init__(self, chunks: Sequence[ScheduledChunk], prefix_length: int) -> None:
        self._chunks, self._prefix_length = chunks, prefix_length
        self.query_count = sum(chunk.token_count for chunk in chunks)
        self._layouts: dict[tuple[int | None, torch.Size], _SparseLayout] = {}

    def compute_output(
        self, query: Tensor, layer_cache: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Return the output for `query`. Both have shape (queries, KV heads, group, head size)."""
        layout_key = options.sliding_window, query.shape
        if layout_key not in self._layouts:
            self._layouts[layout_key] = self._build_layout(*layout_key, len(layer_cache))
        layout, table = self._layouts[layout_key], layer_cache.flatten(0, 2)
        prefix_length = len(layout.prefix_slots)
        keys, values = layer_cache.index_select(0, layout.prefix_slots).permute(1, 2, 0, 3)

        products = torch.sparse.sampled_addmm(layout.pattern, query.flatten(0, 2), table.T, beta=0)
        scores = query.new_full((*query.shape[:-1], layout.width), -torch.inf)
        scores.put_(layout.score_indices, options.scale_scores(products.values()))
        prefix_products = torch.einsum("qhgd,hkd->qhgk", query, keys)
        scores[..., :prefix_length] = options.scale_scores(prefix_products)
        weights = scores.softmax(dim=-1)
        output = nn.functional.embedding_bag(
            layout.value_rows,
            table,
            layout.pattern.crow_indices(),
            mode="sum",
            per_sample_weights=weights.take(layout.score_indices),
            include_last_offset=True,
        )
        prefix_output = torch.einsum("qhgk,hkd->qhgd", weights[..., :prefix_length], values)
        return output.view(query.shape).add_(prefix_output)

    def _build_layout(
        self, sliding_window: int | None, query_shape: torch.Size, capacity: int
    ) -> _SparseLayout:
        _, kv_head_count, group_size, _ = query_shape
        chunk_indices, positions = locate_queries(self._chunks)
        starts = np.maximum(positions + 1 - (sliding_window or capacity), 0)
        prefix_length = 0 if starts.any() else self._prefix_length
        starts = np.maximum(starts, prefix_length)
        key_counts = positions + 1 - starts
        width = prefix_length + int(key_counts.max())
        kv_heads = np.arange(kv_head_count).repeat(group_size)[:, None]
        key_rows = []
        for index, start, position in zip(chunk_indices, starts, positions, strict=True):
            # The CSR format requires sorted columns, and attention ignores the order of keys.
            slots = np.sort(self._chunks[index].slot_mapping[start : position + 1])
            key_rows.append((2 * kv_head_count * slots + kv_heads).ravel())
        columns, row_lengths = (
            torch.from_numpy(np.concatenate(key_rows)),
            key_counts.repeat(len(kv_heads)),
        )
        row_offsets = np.concatenate([[0], row_lengths.cumsum()])
        shifts = np.arange(len(row_lengths)) * width + prefix_length - row_offsets[:-1]
        _suppress_csr_warning()
        pattern = torch.sparse_csr_tensor(
            torch.from_numpy(row_offsets),
            columns,
            torch.zeros(len(columns), dtype=torch.float32),
            (len(row_lengths), 2 * kv_head_count * capacity),
            check_invariants=torch.sparse.check_sparse_tensor_invariants.is_enabled(),
        )
        return _SparseLayout(
            torch.from_numpy(self._chunks[0].slot_mapping[:prefix_length]),
            pattern,
            columns + kv_head_count,
            torch.from_numpy(np.arange(len(columns)) + shifts.repeat(row_lengths)),
            width,
        )


@cache
def _suppress_csr_warning() -> None:
    """torch warns once for each process that CSR tensors are in beta."""
    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1, 1, device="cpu").to_sparse_csr()
