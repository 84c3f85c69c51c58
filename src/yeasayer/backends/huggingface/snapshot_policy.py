"""Predict the KV cache slots at which a snapshot of the recurrent state will be needed."""

from collections.abc import Iterable, Sequence

import numpy as np

from yeasayer.backends.huggingface.attention_kernels import ScheduledChunk
from yeasayer.backends.huggingface.running_sequence import RunningSequence
from yeasayer.backends.huggingface.sequence import TokenizedRequest
from yeasayer.core.arrays import Ints

# Running sequences leave this many snapshots for the prefixes that waiting prompts share.
BRANCH_SNAPSHOT_COUNT = 2


def count_snapshots(requests: Iterable[TokenizedRequest]) -> int:
    """Return the snapshots that running `requests` need: one to continue, one to backtrack."""
    return sum(
        (tokenized.max_sequence_length > len(tokenized.prompt))
        + bool(tokenized.answer_tokens.depth or tokenized.request.verdict_position)
        for tokenized in requests
    )


def list_branch_lengths(prefix_lengths: list[int], retains_prefix: bool) -> Ints:
    """Return `prefix_lengths`, followed by those that the next call is predicted to reuse.

    Those are the prefix of all prompts of this call, and the prefix shared with the previous call.
    """
    first_length, *other_lengths = prefix_lengths
    predicted_lengths = [min(other_lengths, default=first_length), first_length]
    return np.array(prefix_lengths + predicted_lengths * retains_prefix)


def select_snapshot_slots(
    running: Sequence[RunningSequence],
    chunks: Sequence[ScheduledChunk],
    prefix_slots: Ints,
    next_prefix_lengths: Ints,
) -> list[int]:
    """Return the slots that later batches will continue from, by decreasing priority."""
    resume_slots, fork_slots, draft_slots = [], [], []
    for index, sequence in enumerate(running):
        slots, tokenized = sequence.slot_mapping, sequence.state.tokenized
        length = sequence.num_computed_tokens
        if index < len(chunks):
            # If a draft is rejected in part, its accepted tokens are computed again.
            length = len(chunks[index].slot_mapping) - len(sequence.draft_ids)
            draft_slots += chunks[index].slot_mapping[length:][-1:].tolist()
        if 0 < length < len(slots):
            resume_slots.append(int(slots[length - 1]))
        if sequence.fork_length or tokenized.request.verdict_position:
            fork_slots.append(int(slots[(sequence.fork_length or len(tokenized.prompt)) - 1]))
    # A waiting prompt leaves the last admitted one at the minimum of the prefix lengths between.
    lengths = np.unique(np.minimum.accumulate(next_prefix_lengths))
    lengths = lengths[lengths > 0]
    saved_token_counts = np.diff(lengths, prepend=0)
    branch_slots = prefix_slots[lengths[np.argsort(-saved_token_counts)] - 1].tolist()
    return [*resume_slots, *fork_slots, *branch_slots, *draft_slots]
