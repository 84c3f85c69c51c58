"""Snapshots of recurrent state, from which a sequence continues or a shared prefix forks.

Unlike keys and values, a recurrent state summarizes all earlier tokens and can take tens of
megabytes. It is therefore stored at only a few KV cache slots. A sequence whose previous token has
no snapshot is recomputed from the latest token that has one, so eviction costs only time.
"""

from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from yeasayer.backends.huggingface.attention_kernels import ScheduledChunk
from yeasayer.backends.huggingface.tree_scan import TokenForest
from yeasayer.core.arrays import Ints

# A method of `TokenForest`, with all arguments bound except the initial states.
Recurrence = Callable[[Sequence[Tensor]], tuple[Tensor, Sequence[Tensor]]]


class StateCache:
    """At most `capacity` snapshots. Each is dropped when its slot's KV entries are overwritten.

    Attributes:
        has_running_sums: Whether a snapshot includes the sums of hidden states, for mean pooling.
        rows: For each slot that has a snapshot, its index in `tensors`, the oldest first.
        tensors: The snapshots of each recurrence, with shape (capacity, *state shape).
    """

    def __init__(self, capacity: int, *, has_running_sums: bool) -> None:
        self.capacity = capacity
        self.has_running_sums = has_running_sums
        self.rows: dict[int, int] = {}
        self.tensors: dict[Hashable, Tensor] = {}

    def find_resume_position(self, prefix_slots: Ints, batch_slots: Container[int]) -> int:
        """Return the length of the longest prefix that ends in a snapshot or in `batch_slots`."""
        for length in range(len(prefix_slots), 0, -1):
            if (slot := int(prefix_slots[length - 1])) in self.rows or slot in batch_slots:
                return length
        return 0

    def extract_prefix(self, prefix_slots: Ints) -> StateCache:
        """Move the snapshots at `prefix_slots` to a cache whose slots are their positions."""
        capacity = int(np.isin(prefix_slots, [*self.rows]).sum())
        prefix = StateCache(capacity, has_running_sums=self.has_running_sums)
        prefix.load_prefix(self, prefix_slots)
        return prefix

    def load_prefix(self, source: StateCache, prefix_slots: Ints) -> None:
        """Move the last snapshots of `source` at `prefix_slots` to the slots from 0 upward."""
        if source.has_running_sums != self.has_running_sums:
            return
        positions = np.flatnonzero(np.isin(prefix_slots, [*source.rows]))[::-1][: self.capacity]
        source_rows = [source.rows[slot] for slot in prefix_slots[positions].tolist()]
        self.rows = {position: row for row, position in enumerate(positions.tolist())}
        # Freeing each tensor in turn limits peak memory.
        while source.tensors:
            key, snapshots = source.tensors.popitem()
            self.tensors[key] = snapshots.new_empty(self.capacity, *snapshots.shape[1:])
            self.tensors[key][: len(source_rows)] = snapshots[source_rows]


class RecurrentBatch:
    """The snapshots that one forward pass reads and writes.

    Args:
        chunks: Each starts at a position that `StateCache.find_resume_position` returned.
        snapshot_slots: The slots that should have a snapshot afterward, by decreasing priority.
        prefix_slots: Existing snapshots at these slots are evicted after all the remaining ones.
    """

    def __init__(
        self,
        chunks: Sequence[ScheduledChunk],
        cache: StateCache,
        snapshot_slots: Iterable[int],
        prefix_slots: Ints,
    ) -> None:
        self.cache = cache
        parents: list[int] = []
        nodes_by_slot: dict[int, int] = {}
        # Initial state 0 is the zero state, before the first token.
        source_indices: dict[int | None, int] = {None: 0}
        for chunk in chunks:
            parent_slot = int(chunk.slot_mapping[chunk.start - 1]) if chunk.start else None
            nodes = range(len(parents), len(parents) + chunk.token_count)
            if parent_slot is not None and parent_slot in nodes_by_slot:
                parents.append(nodes_by_slot[parent_slot])
            else:
                parents.append(~source_indices.setdefault(parent_slot, len(source_indices)))
            parents += nodes[:-1]
            nodes_by_slot.update(
                zip(chunk.slot_mapping[chunk.start :].tolist(), nodes, strict=True)
            )
        self._source_rows = [cache.rows[slot] for slot in source_indices if slot is not None]

        valid_rows = {slot: row for slot, row in cache.rows.items() if slot not in nodes_by_slot}
        candidates = chain(
            (slot for slot in snapshot_slots if slot in nodes_by_slot or slot in valid_rows),
            prefix_slots[np.isin(prefix_slots, [*valid_rows])].tolist(),
            reversed(valid_rows),
        )
        kept_slots = dict.fromkeys(islice(dict.fromkeys(candidates), cache.capacity))
        # New snapshots are added by `commit`, so a failed pass leaves none half-written.
        cache.rows = {slot: row for slot, row in valid_rows.items() if slot in kept_slots}
        free_rows = sorted(set(range(cache.capacity)).difference(cache.rows.values()))
        new_slots = (slot for slot in kept_slots if slot in nodes_by_slot)
        self._new_rows = dict(zip(new_slots, free_rows, strict=False))
        output_nodes = [nodes_by_slot[slot] for slot in self._new_rows]
        self.forest = TokenForest(np.array(parents), output_nodes)

    def run_recurrence(self, key: Hashable, zero_state: Tensor, recurrence: Recurrence) -> Tensor:
        """Return the output of `recurrence` from the snapshots under `key`, and update those."""
        tensors = self.cache.tensors
        initial_states = [zero_state, *(tensors[key][row] for row in self._source_rows)]
        with torch.autocast(zero_state.device.type, enabled=False):
            outputs, states = recurrence(initial_states)
        if states:
            if key not in tensors:
                tensors[key] = zero_state.new_empty(self.cache.capacity, *zero_state.shape)
            torch._foreach_copy_([tensors[key][row] for row in self._new_rows.values()], [*states])
        return outputs

    def commit(self) -> None:
        """Make the new snapshots available, after the forward pass has succeeded."""
        self.cache.rows |= self._new_rows
