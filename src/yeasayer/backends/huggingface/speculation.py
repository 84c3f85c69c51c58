"""Speculative decoding by prompt lookup: draft the tokens that followed an earlier n-gram.

Replies quote their prompt and repeat themselves. One forward pass verifies a whole draft, and only
tokens that greedy decoding would produce are accepted, so the reply is unchanged.
"""

from array import array
from collections.abc import Iterable
from itertools import cycle, islice

import numpy as np

from yeasayer.backends.huggingface.answer_tokens import TokenIds
from yeasayer.backends.huggingface.sequence import SequenceState, StepInput, StepOutput

_MAX_MATCH_LENGTH = 12
_MAX_DRAFT_LENGTH = 16


def propose_draft(state: SequenceState, overhead_ratio: float) -> TokenIds:
    """Return the likely tokens after `state.token_ids`, if `state.step` only decodes greedily.

    Args:
        overhead_ratio: The fixed cost of the forward pass, relative to the cost of its tokens.
    """
    if overhead_ratio * _MAX_MATCH_LENGTH < 1 or not _is_greedy_step(state.step):
        return ()
    match_length, start = _find_longest_match(state.token_ids)
    # Draft token k is accepted with a probability of about m / (m + k), where m = match_length - 1.
    # It costs one token, and if it is accepted, it saves 1 + overhead_ratio.
    length = min(int(max(match_length - 1, 0) * overhead_ratio), _MAX_DRAFT_LENGTH)
    # A match that ends less than `length` tokens ago is a loop.
    return tuple(islice(cycle(state.token_ids[start:]), length))


def advance_through_draft(
    state: SequenceState, draft_ids: TokenIds, outputs: Iterable[StepOutput]
) -> None:
    """Consume the output of `state.step`, then that of each accepted draft token."""
    continuation_ids = state.step.continuation_ids
    first_output, *draft_outputs = outputs
    state.advance(first_output)
    for token_id, output in zip(draft_ids, draft_outputs, strict=True):
        continuation_ids += (token_id,)
        if state.output is not None or state.step != StepInput(continuation_ids):
            break
        state.advance(output)


def _is_greedy_step(step: StepInput) -> bool:
    return step == StepInput(step.continuation_ids)


def _find_longest_match(token_ids: array[int]) -> tuple[int, int]:
    """Return the length of the longest suffix that occurs earlier, and where it last ends there."""
    tokens = np.asarray(token_ids)
    length, ends = 0, np.arange(len(tokens))
    while length < _MAX_MATCH_LENGTH:
        candidates = ends[ends > length]
        matches = candidates[tokens[candidates - length - 1] == tokens[len(tokens) - length - 1]]
        if not len(matches):
            break
        length, ends = length + 1, matches
    return length, int(ends[-1])
