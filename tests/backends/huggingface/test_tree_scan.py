"""The chunked kernels match a token-by-token recurrence on any forest."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from yeasayer.backends.huggingface.tree_scan import TokenForest

INITIAL_STATE_COUNT = 3
GROUP_COUNT, HEAD_COUNT, KEY_SIZE, VALUE_SIZE = 2, 4, 5, 3


@st.composite
def build_forests(draw):
    """Return the parents and the output nodes. Runs are shorter and longer than a chunk."""
    parents = []
    for length in draw(st.lists(st.integers(1, 20) | st.integers(60, 140), min_size=1, max_size=8)):
        parent = draw(st.integers(-INITIAL_STATE_COUNT, len(parents) - 1))
        parents += [parent, *range(len(parents), len(parents) + length - 1)]
    return parents, draw(st.lists(st.integers(0, len(parents) - 1), unique=True, max_size=4))


def assert_matches_recurrence(forest, state_shape, run_kernel, run_step):
    """`run_step(node, state)` returns the node's output and new state."""
    parents, output_nodes = forest
    initial_states = torch.randn(INITIAL_STATE_COUNT, *state_shape).unbind()
    outputs, states = run_kernel(TokenForest(np.array(parents), output_nodes), initial_states)
    expected = []
    for node, parent in enumerate(parents):
        expected.append(
            run_step(node, expected[parent][1] if parent >= 0 else initial_states[~parent])
        )
    expected_outputs, expected_states = zip(*expected, strict=True)
    torch.testing.assert_close(outputs, torch.stack(expected_outputs), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        [*states], [expected_states[node] for node in output_nodes], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("is_delta_rule", [True, False])
@settings(max_examples=15, derandomize=True, deadline=None)
@given(forest=build_forests())
def test_scan_matches_recurrence(is_delta_rule, forest):
    torch.manual_seed(0)
    node_count = len(forest[0])
    query, key = torch.nn.functional.normalize(
        torch.randn(2, node_count, GROUP_COUNT, KEY_SIZE), dim=-1
    )
    value, beta = (
        torch.randn(node_count, HEAD_COUNT, VALUE_SIZE),
        2 * torch.rand(node_count, HEAD_COUNT),
    )
    # The first head remembers across chunks. The last forgets at rates that differ by 1e10.
    log_decay = -(torch.rand(node_count, HEAD_COUNT) ** 6) * torch.tensor([0.01, 1, 30, 3000])

    def run_step(node, state):
        head_query, head_key = (
            vectors[node].repeat_interleave(HEAD_COUNT // GROUP_COUNT, 0)[:, None]
            for vectors in (query, key)
        )
        state, update = state * log_decay[node, :, None, None].exp(), value[node, :, None]
        if is_delta_rule:
            update = beta[node, :, None, None] * (update - head_key @ state)
        state = state + head_key.mT @ update
        return (head_query @ state)[:, 0], state

    def run_kernel(forest, states):
        return forest.scan(query, key, value, log_decay, beta if is_delta_rule else None, states)

    assert_matches_recurrence(forest, (HEAD_COUNT, KEY_SIZE, VALUE_SIZE), run_kernel, run_step)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(forest=build_forests(), width=st.integers(1, 4))
def test_convolution_matches_recurrence(forest, width):
    torch.manual_seed(0)
    inputs, weight = torch.randn(len(forest[0]), VALUE_SIZE), torch.randn(VALUE_SIZE, width)

    def run_step(node, state):
        window = torch.cat([inputs[node, None], state])
        return (window.flip(0) * weight.T).sum(dim=0), window[:-1]

    def run_kernel(forest, states):
        return forest.convolve(inputs, weight, states)

    assert_matches_recurrence(forest, (width - 1, VALUE_SIZE), run_kernel, run_step)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(forest=build_forests())
def test_running_sums_match_recurrence(forest):
    torch.manual_seed(0)
    values = torch.randn(len(forest[0]), VALUE_SIZE)
    assert_matches_recurrence(
        forest,
        (VALUE_SIZE,),
        lambda forest, states: forest.compute_running_sums(values, states),
        lambda node, state: (state + values[node],) * 2,
    )
