"""Continuous batching with a prefix cache, so that each distinct prefix is computed once.

Prompts run in sorted order, which is a depth-first traversal of their trie: a prompt reuses the KV
cache slots of its common prefix with the previous prompt. Each batch is filled with the next tokens
of the running sequences and then with new prompts, so decoding needs no separate forward passes.
The first prompt of a call reuses its common prefix with the last prompt of the previous call.

Most replies are far shorter than their token budget, so a sequence starts with few slots for its
reply. One that needs more while none are free is preempted, and is recomputed after the others.

A hybrid model, and mean pooling, can continue only from a slot that has a snapshot of the recurrent
state. The scheduler predicts those slots, and recomputes tokens where a snapshot is missing.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch

from yeasayer.backends.huggingface.architecture import (
    compute_kv_bytes_per_token,
    compute_recurrent_state_bytes,
    find_recurrent_mixers,
    get_hidden_state_shape,
    supports_prefix_cache,
)
from yeasayer.backends.huggingface.arithmetic import get_product_dtype
from yeasayer.backends.huggingface.attention import KVCache, PackedBatch
from yeasayer.backends.huggingface.attention_plan import get_common_prefix_length
from yeasayer.backends.huggingface.model_runner import ModelRunner
from yeasayer.backends.huggingface.recurrent_state import RecurrentBatch, StateCache
from yeasayer.backends.huggingface.running_sequence import (
    RunningSequence,
    append_drafts,
    run_step,
    schedule_chunks,
)
from yeasayer.backends.huggingface.sequence import SequenceState, TokenizedRequest
from yeasayer.backends.huggingface.snapshot_policy import (
    BRANCH_SNAPSHOT_COUNT,
    count_snapshots,
    list_branch_lengths,
    select_snapshot_slots,
)
from yeasayer.core.arrays import Ints
from yeasayer.core.outputs import MEAN

# With these limits, Python, torch and a forward pass need at most 1.5 GB beyond the weights.
# Each pair is the size of the KV cache and of the state cache.
_CPU_CACHE_BYTES = 176 << 20, 64 << 20
_CPU_HYBRID_CACHE_BYTES = 64 << 20, 256 << 20
# A recurrent layer holds about twenty temporary tensors of the size of its convolution's input.
_CPU_CONVOLUTION_BYTES = 8 << 20
_CPU_LOGITS_BYTES = 48 << 20


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    """Batch size limits of the scheduler.

    Attributes:
        max_num_batched_tokens: Maximum tokens in one forward pass.
        attention_block_size: Maximum query tokens that share one set of keys.
        kv_cache_size: Capacity of the KV cache, in tokens. It grows to fit the longest sequence.
        max_num_seqs: Maximum sequences that run concurrently.
        state_cache_size: Maximum snapshots of the recurrent state, where there is one.
        reply_slot_count: The slots first reserved for a reply; at least 1.
        forward_pass_overhead: The fixed cost of a forward pass, in tokens. It limits draft lengths.
    """

    max_num_batched_tokens: int
    attention_block_size: int
    kv_cache_size: int
    max_num_seqs: int
    state_cache_size: int = 8
    reply_slot_count: int = 80
    forward_pass_overhead: int = 24

    @classmethod
    def from_runner(cls, runner: ModelRunner) -> SchedulerConfig:
        """Return the default limits for the model and the device of `runner`."""
        device, config = runner.model.device, runner.model.config
        is_cuda = device.type == "cuda"
        recurrent_state_bytes = compute_recurrent_state_bytes(runner.model)
        kv_cache_size = state_cache_size = 0
        # Other model types use their own cache, and their configs may have no attention heads.
        if supports_prefix_cache(config):
            kv_budget, state_budget = (
                _CPU_HYBRID_CACHE_BYTES if recurrent_state_bytes else _CPU_CACHE_BYTES
            )
            if is_cuda:
                kv_budget = state_budget = torch.cuda.mem_get_info(device)[0] // 4
            kv_bytes = compute_kv_bytes_per_token(config, get_product_dtype(runner.precision))
            # A model that is truncated below its first attention layer has no keys.
            kv_cache_size = kv_budget // (kv_bytes or 1024)
            sum_bytes = math.prod(get_hidden_state_shape(config)) * torch.float32.itemsize
            state_bytes = recurrent_state_bytes + sum_bytes
            state_cache_size = max(BRANCH_SNAPSHOT_COUNT + 1, state_budget // state_bytes)
        if is_cuda:
            return cls(
                max_num_batched_tokens=8192,
                attention_block_size=256,
                kv_cache_size=kv_cache_size,
                max_num_seqs=2048,
                state_cache_size=state_cache_size,
                forward_pass_overhead=512,
            )
        # Large batches amortize weight reads, until activations exceed glibc's mmap threshold.
        token_count = 1024 if get_hidden_state_shape(config)[1] <= 1024 else 512
        for convolution in find_recurrent_mixers(runner.model).values():
            token_count = min(token_count, _CPU_CONVOLUTION_BYTES // (4 * convolution.in_channels))
        return cls(
            max_num_batched_tokens=token_count,
            attention_block_size=64,
            kv_cache_size=kv_cache_size,
            max_num_seqs=min(128, _CPU_LOGITS_BYTES // (4 * config.get_text_config().vocab_size)),
            state_cache_size=state_cache_size,
        )


def sort_by_prefix(requests: Sequence[TokenizedRequest]) -> list[tuple[TokenizedRequest, int]]:
    """Sort `requests` by prompt, and pair each with the prefix length that it can reuse."""
    sorted_requests = sorted(requests, key=lambda request: request.prompt)
    # A prompt's last token is always computed, since its logits are needed. It is never reused
    # if it is steered.
    prefix_lengths = [
        get_common_prefix_length(
            previous.prompt[: -1 if previous.request.steering else None], current.prompt[:-1]
        )
        for previous, current in pairwise(sorted_requests)
    ]
    return list(zip(sorted_requests, [0, *prefix_lengths], strict=False))


def run_with_prefix_cache(
    runner: ModelRunner,
    requests: Sequence[TokenizedRequest],
    start_sequence: Callable[[TokenizedRequest], SequenceState],
    config: SchedulerConfig,
) -> Iterator[list[SequenceState]]:
    """Yield the sequences that each forward pass finishes. Halves the batch if out of memory."""
    if not requests:
        return
    if preempted := (yield from _Scheduler(runner, requests, start_sequence, config).run_batches()):
        states = {id(state.tokenized): state for state in preempted}
        requests = [state.tokenized for state in preempted]
        max_length = max(request.max_sequence_length for request in requests)
        config = replace(config, reply_slot_count=max_length)
        yield from run_with_prefix_cache(runner, requests, lambda item: states[id(item)], config)


class _Scheduler:
    """The queues and the caches for one nonempty list of requests."""

    def __init__(
        self,
        runner: ModelRunner,
        requests: Sequence[TokenizedRequest],
        start_sequence: Callable[[TokenizedRequest], SequenceState],
        config: SchedulerConfig,
    ) -> None:
        self._runner, self._start_sequence, self._config = runner, start_sequence, config
        self._waiting = waiting = deque(sort_by_prefix(requests))
        self._running: list[RunningSequence] = []
        self._preempted: list[SequenceState] = []
        total_slot_count = sum(request.max_sequence_length - length for request, length in waiting)
        max_length = max(request.max_sequence_length for request in requests)
        self._kv_cache = KVCache(max(min(config.kv_cache_size, total_slot_count), max_length))
        self._state_cache = _create_state_cache(runner, requests, config)
        (first_request, _), (self._last_request, _) = waiting[0], waiting[-1]
        retained_length = self._load_retained_prefix(first_request)
        waiting[0] = first_request, retained_length
        # The slots of the prompt that was admitted last.
        self._prefix_slots: Ints = np.arange(retained_length, dtype=np.int64)
        prefix_lengths = [length for _, length in waiting]
        self._branch_lengths = list_branch_lengths(prefix_lengths, runner.retains_prefix)

    def run_batches(self) -> Generator[list[SequenceState], None, list[SequenceState]]:
        """Yield the sequences that each forward pass finishes, and return the preempted ones."""
        while self._waiting or self._running:
            self._admit_sequences(self._grow_sequences())
            if not (running := self._running):
                break
            try:
                self._run_batch()
            except torch.OutOfMemoryError:
                if (token_count := self._config.max_num_batched_tokens) == 1:
                    raise
                self._config = replace(self._config, max_num_batched_tokens=token_count // 2)
            yield [sequence.state for sequence in running if sequence.state.output is not None]
            self._running = [sequence for sequence in running if sequence.state.output is None]
        if self._runner.retains_prefix:
            self._retain_prefix()
        return self._preempted

    def _find_free_slots(self) -> Ints:
        # A growing sequence must not overwrite the last prompt, which may be retained.
        reserved_length = self._waiting[0][1] if self._waiting else len(self._last_request.prompt)
        slot_mappings = (sequence.slot_mapping for sequence in self._running)
        free_mask = np.ones(self._kv_cache.capacity, dtype=bool)
        free_mask[np.concatenate([self._prefix_slots[:reserved_length], *slot_mappings])] = False
        return np.flatnonzero(free_mask)

    def _grow_sequences(self) -> Ints:
        """Give more slots to, or preempt, each sequence that needs them. Return the free slots."""
        free_slots = self._find_free_slots()
        for sequence in [*self._running]:
            if not (slot_count := sequence.missing_slot_count):
                continue
            slots = sequence.slot_mapping
            if slot_count <= len(free_slots):
                sequence.slot_mapping = np.concatenate([slots, free_slots[:slot_count]])
                free_slots = free_slots[slot_count:]
            else:
                self._running.remove(sequence)
                self._preempted.append(sequence.state)
                free_slots = self._find_free_slots()
                reply_length = len(slots) + slot_count - len(sequence.state.tokenized.prompt)
                if reply_length > self._config.reply_slot_count:
                    self._config = replace(self._config, reply_slot_count=reply_length)
        return free_slots

    def _admit_sequences(self, free_slots: Ints) -> None:
        """Start waiting requests until the batch, the KV cache or the state cache is full."""
        config, running = self._config, self._running
        pending_token_count = sum(
            len(sequence.state.token_ids) - sequence.num_computed_tokens for sequence in running
        )
        snapshot_count = count_snapshots(sequence.state.tokenized for sequence in running)
        max_snapshot_count = math.inf
        if self._state_cache:
            max_snapshot_count = max(0, self._state_cache.capacity - BRANCH_SNAPSHOT_COUNT)
        while (
            self._waiting
            and pending_token_count < config.max_num_batched_tokens
            and len(running) < config.max_num_seqs
        ):
            request, prefix_length = self._waiting[0]
            length = len(request.prompt) + len(request.prefill_ids) + config.reply_slot_count
            slot_count = min(length, request.max_sequence_length) - prefix_length
            snapshot_count += count_snapshots([request])
            if slot_count > len(free_slots) or (running and snapshot_count > max_snapshot_count):
                break
            self._waiting.popleft()
            slots = np.concatenate([self._prefix_slots[:prefix_length], free_slots[:slot_count]])
            self._prefix_slots, free_slots = slots, free_slots[slot_count:]
            self._branch_lengths = self._branch_lengths[1:]
            running.append(RunningSequence(self._start_sequence(request), slots, prefix_length))
            pending_token_count += len(request.prompt) - prefix_length

    def _run_batch(self) -> None:
        config, running, state_cache = self._config, self._running, self._state_cache
        max_token_count, device = config.max_num_batched_tokens, self._runner.model.device
        chunks = schedule_chunks(running, state_cache, max_token_count)
        chunks = append_drafts(
            running, chunks, max_token_count, config.max_num_seqs, config.forward_pass_overhead
        )
        recurrent_batch = None
        if state_cache:
            slots = select_snapshot_slots(running, chunks, self._prefix_slots, self._branch_lengths)
            recurrent_batch = RecurrentBatch(chunks, state_cache, slots, self._prefix_slots)
        batch = PackedBatch(chunks, self._kv_cache, config.attention_block_size, device)
        run_step(self._runner, running[: len(chunks)], chunks, batch, recurrent_batch)

    def _load_retained_prefix(self, request: TokenizedRequest) -> int:
        """Return the length of the prefix of `request` that is now in the first slots."""
        if (retained := self._runner.pop_retained_prefix()) is None:
            return 0
        prefix, snapshots = retained
        length = self._kv_cache.load_prefix(prefix, request.prompt[:-1])
        if self._state_cache and snapshots:
            self._state_cache.load_prefix(snapshots, np.arange(length))
        return length

    def _retain_prefix(self) -> None:
        # Steering starts at a prompt's last token, so the earlier ones are valid for any request.
        token_ids = self._last_request.prompt[:-1][: self._config.kv_cache_size]
        slots = self._prefix_slots[: len(token_ids)]
        self._runner.retained_prefix = (
            self._kv_cache.extract_prefix(token_ids, slots),
            self._state_cache and self._state_cache.extract_prefix(slots),
        )


def _create_state_cache(
    runner: ModelRunner, requests: Sequence[TokenizedRequest], config: SchedulerConfig
) -> StateCache | None:
    needs_mean = any(MEAN in tokenized.request.captures for tokenized in requests)
    if not needs_mean and not find_recurrent_mixers(runner.model):
        return None
    # Further snapshots would occupy memory, and be evicted unused.
    useful_count = 4 * (min(len(requests), config.max_num_seqs) + BRANCH_SNAPSHOT_COUNT)
    return StateCache(min(config.state_cache_size, useful_count), has_running_sums=needs_mean)
