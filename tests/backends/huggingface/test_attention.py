"""Each attention kernel matches attention for one query at a time, on random prefix trees."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from yeasayer.backends.huggingface.attention_kernels import (
    AttentionOptions,
    DenseAttention,
    ScheduledChunk,
    SparseAttention,
)
from yeasayer.backends.huggingface.attention_plan import (
    _split_into_blocks,
    _stack_blocks,
    plan_attention,
)

CPU = torch.device("cpu")
KV_HEAD_COUNT, GROUP_SIZE, HEAD_SIZE = 2, 3, 8
# For each sequence: (keys shared with the previous sequence, other cached keys, queries).
SEQUENCE_SHAPES = st.lists(
    st.tuples(st.integers(0, 20), st.integers(0, 30), st.sampled_from([1, 1, 1, 2, 9])),
    min_size=1,
    max_size=6,
)
OPTIONS = st.builds(
    AttentionOptions, st.just(0.4), st.sampled_from([None, 1, 7, 40]), st.sampled_from([None, 2.0])
)


def make_chunks(sequence_shapes, prefix_length):
    """Return chunks with shuffled slots, all of which start with `prefix_length` shared slots."""
    capacity = prefix_length + sum(map(sum, sequence_shapes))
    free_slots = iter(np.random.default_rng(0).permutation(capacity))
    chunks, slots = [], np.fromiter(free_slots, np.int64, prefix_length)
    for shared_count, cached_count, query_count in sequence_shapes:
        new_slots = np.fromiter(free_slots, np.int64, cached_count + query_count)
        slots = np.concatenate([slots[: prefix_length + shared_count], new_slots])
        chunks.append(ScheduledChunk(slots, len(slots) - query_count))
    return chunks, capacity


def compute_reference(chunks, query, layer_cache, options):
    key_sets = [
        chunk.slot_mapping[: position + 1][-(options.sliding_window or position + 1) :]
        for chunk in chunks
        for position in range(chunk.start, len(chunk.slot_mapping))
    ]
    outputs = []
    for heads, slots in zip(query.double(), key_sets, strict=True):
        keys, values = layer_cache[slots].double().permute(1, 2, 0, 3)
        scores = heads @ keys.mT * options.scale
        if options.softcap:
            scores = options.softcap * torch.tanh(scores / options.softcap)
        outputs.append(scores.softmax(dim=-1) @ values)
    return torch.stack(outputs).float()


def build_calls(kernel, chunks, prefix_length):
    if kernel == "sparse":
        return [SparseAttention(chunks, prefix_length)]
    if kernel == "stacked":
        return [
            DenseAttention(stack, CPU) for stack in _stack_blocks(_split_into_blocks(chunks, 4))
        ]
    return plan_attention(chunks, 4, CPU, torch.float32)


@pytest.mark.parametrize("kernel", ["sparse", "stacked", "planned"])
@settings(max_examples=40, deadline=None, derandomize=True)
@given(SEQUENCE_SHAPES, st.sampled_from([0, 5]), OPTIONS)
def test_kernel_matches_reference(kernel, sequence_shapes, prefix_length, options):
    chunks, capacity = make_chunks(sequence_shapes, prefix_length)
    generator = torch.Generator().manual_seed(0)
    # Slots that were never written may hold anything.
    layer_cache = torch.full((capacity, 2, KV_HEAD_COUNT, HEAD_SIZE), torch.nan)
    used_slots = np.unique(np.concatenate([chunk.slot_mapping for chunk in chunks]))
    layer_cache[used_slots] = torch.randn(layer_cache[used_slots].shape, generator=generator)
    query_count = sum(chunk.token_count for chunk in chunks)
    query = torch.randn(query_count, KV_HEAD_COUNT, GROUP_SIZE, HEAD_SIZE, generator=generator)

    calls = build_calls(kernel, chunks, prefix_length)
    queries = query.split([call.query_count for call in calls])
    with torch.sparse.check_sparse_tensor_invariants():
        outputs = [
            call.compute_output(call_query, layer_cache, options)
            for call, call_query in zip(calls, queries, strict=True)
        ]
    expected = compute_reference(chunks, query, layer_cache, options)
    torch.testing.assert_close(torch.cat(outputs), expected, atol=1e-5, rtol=1e-4)


def test_accelerator_runs_batch_of_short_prompts_in_one_call():
    chunks, _ = make_chunks([(index % 2 * 60, 0, 20 + index % 70) for index in range(150)], 40)
    calls = plan_attention(chunks, 256, torch.device("meta"), torch.float16)
    assert [call.query_count for call in calls] == [sum(chunk.token_count for chunk in chunks)]


def test_accelerator_does_not_pad_short_prompts_to_length_of_long_prompt():
    chunks, _ = make_chunks([(0, 0, 50)] * 100 + [(0, 8000, 256)], 0)
    calls = plan_attention(chunks, 256, torch.device("meta"), torch.float16)
    assert [call.query_count for call in calls] == [5000, 256]


@pytest.mark.parametrize(
    ("sequence_shape", "dtype", "expected"),
    [
        ((0, 100, 1), torch.float32, SparseAttention),
        ((0, 100, 1), torch.bfloat16, DenseAttention),
        ((0, 0, 100), torch.float32, DenseAttention),
    ],
)
def test_cpu_uses_sparse_kernel_only_to_decode_in_float32(sequence_shape, dtype, expected):
    chunks, _ = make_chunks([sequence_shape] * 32, 80)
    assert {type(call) for call in plan_attention(chunks, 64, CPU, dtype)} == {expected}
