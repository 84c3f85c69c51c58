"""Select the tokens of the running sequences for one batch, run it, and advance the sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from yeasayer.backends.huggingface.answer_tokens import TokenIds
from yeasayer.backends.huggingface.attention import PackedBatch
from yeasayer.backends.huggingface.attention_kernels import ScheduledChunk
from yeasayer.backends.huggingface.attention_plan import get_common_prefix_length
from yeasayer.backends.huggingface.model_runner import ModelRunner
from yeasayer.backends.huggingface.recurrent_state import RecurrentBatch, StateCache
from yeasayer.backends.huggingface.sequence import SequenceState, StepInput
from yeasayer.backends.huggingface.speculation import advance_through_draft, propose_draft
from yeasayer.backends.huggingface.steering_hooks import SteeringHooks
from yeasayer.core.arrays import Ints

_SLOT_INCREMENT = 16


@dataclass(slots=True, eq=False)
class RunningSequence:
    """A sequence, with a KV cache slot for each of its tokens and for some later positions.

    Attributes:
        fork_length: The length at which its answers diverge, once that step has been scheduled.
        draft_ids: The speculative tokens that follow the sequence in the scheduled batch.
    """

    state: SequenceState
    slot_mapping: Ints
    num_computed_tokens: int
    fork_length: int | None = None
    draft_ids: TokenIds = ()

    @property
    def missing_slot_count(self) -> int:
        """The slots to add so that a spare one follows the tokens, if the sequence can grow."""
        token_count, slot_count = len(self.state.token_ids), len(self.slot_mapping)
        if slot_count > token_count:
            return 0
        length = min(token_count + _SLOT_INCREMENT, self.state.tokenized.max_sequence_length)
        return length - slot_count


def schedule_chunks(
    running: Sequence[RunningSequence], state_cache: StateCache | None, max_token_count: int
) -> list[ScheduledChunk]:
    """Fill one batch, oldest sequence first: a sequence may reuse the prefix of an earlier one."""
    chunks: list[ScheduledChunk] = []
    batch_slots: set[int] = set()
    for sequence in running:
        if not max_token_count:
            break
        slots, start = sequence.slot_mapping, sequence.num_computed_tokens
        if state_cache:
            start = state_cache.find_resume_position(slots[:start], batch_slots)
        end = min(len(sequence.state.token_ids), start + max_token_count)
        max_token_count -= end - start
        chunks.append(ScheduledChunk(slots[:end], start))
        batch_slots.update(slots[start:end].tolist())
        state = sequence.state
        if state.tokenized.answer_tokens.depth and state.step.node.child_ids:
            sequence.fork_length = sequence.fork_length or len(state.token_ids)
    return chunks


def append_drafts(
    running: Sequence[RunningSequence],
    chunks: Sequence[ScheduledChunk],
    max_token_count: int,
    max_logits_count: int,
    pass_overhead: int,
) -> list[ScheduledChunk]:
    """Extend `chunks` by draft tokens, each of which takes a token and a row of logits."""
    token_count = sum(chunk.token_count for chunk in chunks)
    spare_count = min(max_token_count - token_count, max_logits_count - len(chunks))
    extended_chunks = []
    for sequence, chunk in zip(running, chunks, strict=False):
        slots, end = sequence.slot_mapping, len(chunk.slot_mapping)
        draft_ids = propose_draft(sequence.state, pass_overhead / token_count)
        sequence.draft_ids = draft_ids[: min(spare_count, len(slots) - end)]
        spare_count -= len(sequence.draft_ids)
        extended_chunks.append(ScheduledChunk(slots[: end + len(sequence.draft_ids)], chunk.start))
    return extended_chunks


def run_step(
    runner: ModelRunner,
    scheduled: Sequence[RunningSequence],
    chunks: Sequence[ScheduledChunk],
    batch: PackedBatch,
    recurrent_batch: RecurrentBatch | None,
) -> None:
    """Run one batch, and advance each sequence whose step it completes."""
    token_ids: list[int] = []
    logits_indices: list[int] = []
    steps: list[StepInput] = []
    for sequence, chunk in zip(scheduled, chunks, strict=True):
        state, end = sequence.state, len(chunk.slot_mapping)
        token_ids += state.token_ids[chunk.start : end]
        if end >= len(state.token_ids):
            token_ids += sequence.draft_ids
            logits_indices += range(len(token_ids) - 1 - len(sequence.draft_ids), len(token_ids))
            steps += [state.step, *(StepInput() for _ in sequence.draft_ids)]
    hooks = SteeringHooks([sequence.state.tokenized for sequence in scheduled], chunks)
    outputs = iter(
        runner.run_packed_batch(token_ids, batch, recurrent_batch, hooks, logits_indices, steps)
    )
    if recurrent_batch:
        recurrent_batch.commit()
    for sequence, chunk in zip(scheduled, chunks, strict=True):
        state, sequence.num_computed_tokens = sequence.state, len(chunk.slot_mapping)
        if sequence.num_computed_tokens >= len(state.token_ids):
            draft_ids = sequence.draft_ids
            previous_ids = state.step.continuation_ids + draft_ids
            advance_through_draft(state, draft_ids, islice(outputs, 1 + len(draft_ids)))
            # The next step may backtrack, so only its common prefix with this one stays cached.
            reused_count = get_common_prefix_length(previous_ids, state.step.continuation_ids)
            cached_length = len(state.tokenized.prompt) + reused_count
            sequence.num_computed_tokens = min(cached_length, len(state.token_ids) - 1)
