"""Divide the queries of a packed batch among attention calls, by their estimated cost.

A cost is a number of query-key pairs in a dense attention call.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from yeasayer.backends.huggingface.attention_kernels import (
    DenseAttention,
    ScheduledChunk,
    SparseAttention,
)
from yeasayer.core.arrays import Ints

# Gathering one key from the KV cache costs about as much as attending to it from this many queries.
_KEY_GATHER_COST = 16
_BLOCK_COST = 4096
_SPARSE_PAIR_COST = 3
_ACCELERATOR_CALL_COST = 1 << 20
# This bounds the copy of the keys and values: 512 MB for a model of 8B parameters in 16 bits.
_MAX_KEYS_PER_CALL = 1 << 17
_MAX_DECODE_CHUNK_LENGTH = 4


@dataclass(slots=True)
class _Block:
    """Adjacent queries. `key_count` is an upper bound on the distinct keys that they attend to."""

    chunks: list[ScheduledChunk]
    query_count: int
    key_count: int

    @property
    def cost(self) -> int:
        return _estimate_dense_cost(self.query_count, self.key_count)

    @property
    def is_decoding(self) -> bool:
        return self.query_count <= _MAX_DECODE_CHUNK_LENGTH * len(self.chunks)


def get_common_prefix_length(first: Sequence[int] | Ints, second: Sequence[int] | Ints) -> int:
    """Return the length of the longest common prefix of `first` and `second`."""
    length = min(len(first), len(second))
    mismatches = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(mismatches[0]) if len(mismatches) else length


def plan_attention(
    chunks: Sequence[ScheduledChunk], max_block_size: int, device: torch.device, dtype: torch.dtype
) -> list[DenseAttention | SparseAttention]:
    """Return calls that cover the tokens of `chunks`, in order."""
    blocks = _split_into_blocks(chunks, max_block_size)
    if device.type != "cpu":
        return [DenseAttention(stack, device) for stack in _stack_blocks(blocks)]
    calls: list[DenseAttention | SparseAttention] = []
    for is_decoding, group in groupby(blocks, lambda block: block.is_decoding):
        run = list(group)
        if is_decoding and dtype == torch.float32 and (call := _plan_sparse_call(run)):
            calls.append(call)
        else:
            # One block's keys stay in the processor's cache.
            calls += [DenseAttention([block.chunks], device) for block in run]
    return calls


def _estimate_dense_cost(query_count: int, key_count: int) -> int:
    return (query_count + _KEY_GATHER_COST) * key_count


def _split_into_blocks(chunks: Sequence[ScheduledChunk], max_block_size: int) -> list[_Block]:
    """Merge adjacent queries unless the masked pairs that this adds cost more than a new block.

    Long prompts that decode concurrently have few common keys, so get small blocks.
    """
    blocks: list[_Block] = []
    for chunk in chunks:
        for start in range(chunk.start, len(chunk.slot_mapping), max_block_size):
            part = ScheduledChunk(chunk.slot_mapping[: start + max_block_size], start)
            block = _Block([part], part.token_count, len(part.slot_mapping))
            if blocks and (last := blocks[-1]).query_count + block.query_count <= max_block_size:
                shared_count = get_common_prefix_length(
                    last.chunks[-1].slot_mapping, part.slot_mapping
                )
                query_count = last.query_count + block.query_count
                key_count = last.key_count + block.key_count - shared_count
                merged_cost = _estimate_dense_cost(query_count, key_count)
                if merged_cost <= last.cost + block.cost + _BLOCK_COST:
                    last.chunks.append(part)
                    last.query_count, last.key_count = query_count, key_count
                    continue
            blocks.append(block)
    return blocks


def _stack_blocks(blocks: Sequence[_Block]) -> Iterator[list[list[ScheduledChunk]]]:
    """Group adjacent blocks into one call unless their padding costs more than a new call."""
    stack: list[list[ScheduledChunk]] = []
    query_count = key_count = unpadded_cost = 0
    for block in blocks:
        query_count, key_count = (
            max(query_count, block.query_count),
            max(key_count, block.key_count),
        )
        unpadded_cost += block.cost
        padded_cost = (len(stack) + 1) * _estimate_dense_cost(query_count, key_count)
        if stack and (
            padded_cost > 1.5 * unpadded_cost + _ACCELERATOR_CALL_COST
            or (len(stack) + 1) * key_count > _MAX_KEYS_PER_CALL
        ):
            yield stack
            stack, unpadded_cost = [], block.cost
            query_count, key_count = block.query_count, block.key_count
        stack.append(block.chunks)
    yield stack


def _plan_sparse_call(blocks: Sequence[_Block]) -> SparseAttention | None:
    """Return one sparse call for `blocks`, or None if dense calls cost less."""
    chunks = [chunk for block in blocks for chunk in block.chunks]
    prefix_length = min(
        get_common_prefix_length(chunks[0].slot_mapping, chunk.slot_mapping[: chunk.start])
        for chunk in chunks
    )
    call = SparseAttention(chunks, prefix_length)
    max_length = max(len(chunk.slot_mapping) for chunk in chunks)
    pair_count = sum(
        chunk.token_count * (len(chunk.slot_mapping) - prefix_length) for chunk in chunks
    )
    cost = _SPARSE_PAIR_COST * pair_count + call.query_count * max_length
    cost += _KEY_GATHER_COST * prefix_length + _BLOCK_COST
    return call if cost < sum(block.cost + _BLOCK_COST for block in blocks) else None
