"""Causal convolutions and linear recurrences over tokens that form a forest of shared prefixes.

A recurrence uses the chunked form of Yang et al., "Gated Delta Networks" (2024), with an ancestor
mask instead of the causal mask. A prefix therefore forks within a chunk at no cost, and a state
matrix is materialized only between chunks or on request.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched, pairwise

import numpy as np
import torch
from torch import Tensor

from yeasayer.core.arrays import Ints

_MAX_CHUNK_SIZE = 64
# Limits temporary tensors. On a GPU, kernel launches cost more than the memory.
_CPU_BATCH_NODE_COUNT = 256
# Smaller factors are flushed to zero, because products of subnormal numbers are slow on a CPU.
_MIN_LOG_DECAY = -40.0


@dataclass(slots=True)
class _Chunk:
    """Nodes that all continue from the state at `source`, which `depth` earlier chunks compute.

    Attributes:
        ancestor_mask: Entry (i, j) is True if `nodes[j]` is `nodes[i]` or one of its ancestors.
    """

    source: int
    depth: int
    nodes: list[int] = field(default_factory=list)
    ancestor_mask: np.ndarray = field(default_factory=lambda: np.eye(_MAX_CHUNK_SIZE, dtype=bool))


class _ChunkBatch:
    """Independent chunks, padded to one size. Padding reads node 0 and writes `padding_node`."""

    def __init__(
        self,
        chunks: Sequence[_Chunk],
        state_nodes: set[int],
        padding_node: int,
        device: torch.device,
    ) -> None:
        size = max(len(chunk.nodes) for chunk in chunks)
        nodes = np.full((len(chunks), size), padding_node)
        for row, chunk in zip(nodes, chunks, strict=True):
            row[: len(chunk.nodes)] = chunk.nodes
        masks = np.stack([chunk.ancestor_mask[:size, :size] for chunk in chunks])
        has_state = np.isin(nodes, [*state_nodes])
        self.sources = [chunk.source for chunk in chunks]
        self.state_nodes: list[int] = nodes[has_state].tolist()
        self._read_nodes, self._write_nodes, self.mask, self.state_chunks, self.state_offsets = (
            torch.from_numpy(array).to(device)
            for array in (
                nodes.ravel() % padding_node,
                nodes.ravel(),
                masks.astype(np.float32)[:, None, None],
                *map(np.ascontiguousarray, has_state.nonzero()),
            )
        )

    def gather_rows(self, rows: Tensor) -> Tensor:
        """Convert (nodes, groups, heads, size) to (chunks, groups, heads, chunk size, size)."""
        selected: Tensor = rows.index_select(0, self._read_nodes).unflatten(
            0, (len(self.sources), -1)
        )
        return selected.movedim(1, 3).contiguous()

    def scatter_rows(self, rows: Tensor, values: Tensor) -> None:
        """Write `values` to `rows`, as the inverse of `gather_rows`."""
        rows.index_copy_(0, self._write_nodes, values.movedim(3, 1).flatten(0, 1))


class TokenForest:
    """The order in which the tokens of a batch depend on each other.

    Args:
        parents: For each node, an earlier node, or `~i` if it continues from initial state i.
        output_nodes: The nodes whose states each method returns.
    """

    def __init__(self, parents: Ints, output_nodes: Sequence[int]) -> None:
        self._parents = parents
        self._output_nodes = [*output_nodes]
        self._chunk_batches: dict[torch.device, list[_ChunkBatch]] = {}
        self._windows: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}

    def convolve(
        self, inputs: Tensor, weight: Tensor, initial_states: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the depthwise causal convolution of `inputs`, and the output nodes' states.

        `inputs` has shape (nodes, channels) and `weight` (channels, width). A state holds the
        last width - 1 inputs, the latest first.
        """
        windows, state_windows = self._get_windows(weight.shape[1], inputs.device)
        rows, taps = torch.cat([inputs, *initial_states]), weight.T.flip(0).contiguous()
        outputs, buffer = rows[: len(inputs)] * taps[0], rows.new_empty(inputs.shape)
        for window, tap in zip(windows[1:], taps[1:], strict=True):
            outputs.addcmul_(torch.index_select(rows, 0, window, out=buffer), tap)
        return outputs, rows[state_windows].unbind()

    def scan(
        self,
        query: Tensor,  # (nodes, groups, key size)
        key: Tensor,
        value: Tensor,  # (nodes, heads, value size)
        log_decay: Tensor,  # (nodes, heads)
        beta: Tensor | None,  # (nodes, heads)
        initial_states: Sequence[Tensor],  # Each (heads, key size, value size)
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Return `query @ state` at each node, and the output nodes' states.

        A node multiplies its parent's state by `exp(log_decay)` and adds `outer(key, update)`. The
        update is `value` in Mamba-2, and `beta * (value - key @ state)` in the delta rule.
        """
        head_shape = key.shape[1], -1
        states = {~index: state for index, state in enumerate(initial_states)}
        value = value.unflatten(1, head_shape)
        outputs = value.new_empty(len(value) + 1, *value.shape[1:])
        for batch in self._get_chunk_batches(value.device):
            queries, keys, updates, log_decays = map(
                batch.gather_rows,
                (query[:, :, None], key[:, :, None], value, _split_heads(log_decay, head_shape)),
            )
            sources = torch.stack([states[node] for node in batch.sources]).unflatten(1, head_shape)
            source_decay = _exponentiate(batch.mask @ log_decays)
            # Summing each path directly avoids the cancellation in a difference of cumulative sums.
            decay = _exponentiate((batch.mask * log_decays.mT) @ (1 - batch.mask).mT) * batch.mask
            if beta is not None:
                betas = batch.gather_rows(_split_heads(beta, head_shape))
                errors = updates.addcmul_(source_decay, keys @ sources, value=-1).mul_(betas)
                system = (decay * betas).mul_(keys @ keys.mT)
                # Transposed, because LAPACK takes column-major matrices.
                updates = torch.linalg.solve_triangular(
                    system.mT, errors.mT, upper=True, left=False, unitriangular=True
                ).mT
            chunk_outputs = (decay * (queries @ keys.mT)) @ updates
            batch.scatter_rows(outputs, chunk_outputs.addcmul_(source_decay, queries @ sources))
            if batch.state_nodes:
                chunks, offsets = batch.state_chunks, batch.state_offsets
                decayed_keys = keys[chunks] * decay[chunks, :, :, offsets, :, None]
                new_states = (decayed_keys.mT @ updates[chunks]).addcmul_(
                    sources.index_select(0, chunks), source_decay[chunks, :, :, offsets, None]
                )
                states.update(zip(batch.state_nodes, new_states.flatten(1, 2), strict=True))
        return outputs[:-1].flatten(1, 2), [states[node] for node in self._output_nodes]

    def compute_running_sums(
        self, values: Tensor, initial_states: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the sum of the (nodes, size) `values` from the root to each node, and states."""
        sums = values.new_empty(len(values) + 1, 1, 1, values.shape[1])
        for batch in self._get_chunk_batches(values.device):
            sources = [
                sums[node, 0, 0] if node >= 0 else initial_states[~node] for node in batch.sources
            ]
            chunk_sums = batch.mask @ batch.gather_rows(values[:, None, None])
            batch.scatter_rows(sums, chunk_sums.add_(torch.stack(sources)[:, None, None, None]))
        return sums[:-1, 0, 0], [sums[node, 0, 0] for node in self._output_nodes]

    def _get_windows(self, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the (width, nodes) rows that `convolve` reads, and the rows of the new states."""
        if (width, device) not in self._windows:
            node_count, parents = len(self._parents), self._parents
            first_state_rows = node_count + ~parents * (width - 1)
            parent_rows = np.where(parents < 0, first_state_rows, parents)
            windows = [np.arange(node_count)]
            for _ in range(width - 1):
                rows = windows[-1]
                windows.append(
                    np.where(rows < node_count, parent_rows[rows % node_count], rows + 1)
                )
            tensor = torch.from_numpy(np.stack(windows)).to(device)
            self._windows[width, device] = tensor, tensor[:-1, self._output_nodes].T
        return self._windows[width, device]

    def _get_chunk_batches(self, device: torch.device) -> list[_ChunkBatch]:
        """Return the chunks in dependency order. Padding at most doubles the size of a chunk."""
        if device not in self._chunk_batches:
            groups = defaultdict(list)
            for chunk in self._chunks:
                groups[chunk.depth, 1 << (len(chunk.nodes) - 1).bit_length()].append(chunk)
            state_nodes = {*self._output_nodes, *(chunk.source for chunk in self._chunks)}
            batches = self._chunk_batches[device] = []
            for (_, size), group in sorted(groups.items()):
                batch_size = _CPU_BATCH_NODE_COUNT // size if device.type == "cpu" else len(group)
                batches += (
                    _ChunkBatch(chunks, state_nodes, len(self._parents), device)
                    for chunks in batched(group, batch_size, strict=False)
                )
        return self._chunk_batches[device]

    @cached_property
    def _chunks(self) -> list[_Chunk]:
        """Add each run of consecutive nodes to its parent's or a sibling's chunk, if it fits."""
        chunks: list[_Chunk] = []
        node_chunks: list[_Chunk] = []
        chunks_by_source: dict[int, _Chunk] = {}
        parents = self._parents
        run_starts = np.flatnonzero(parents[1:] != np.arange(len(parents) - 1)) + 1
        for run_start, run_end in pairwise([0, *run_starts.tolist(), len(parents)]):
            for start in range(run_start, run_end, _MAX_CHUNK_SIZE):
                size, parent = min(_MAX_CHUNK_SIZE, run_end - start), int(parents[start])
                parent_chunk = node_chunks[parent] if parent >= 0 else None
                for chunk in (parent_chunk, chunks_by_source.get(parent)):
                    if chunk and len(chunk.nodes) + size <= _MAX_CHUNK_SIZE:
                        break
                else:
                    depth = parent_chunk.depth + 1 if parent_chunk else 0
                    chunk = chunks_by_source[parent] = _Chunk(parent, depth)
                    chunks.append(chunk)
                rows, mask = slice(len(chunk.nodes), len(chunk.nodes) + size), chunk.ancestor_mask
                if chunk is parent_chunk:
                    mask[rows] = mask[chunk.nodes.index(parent)]
                mask[rows, rows] = np.tri(size, dtype=bool)
                chunk.nodes += range(start, start + size)
                node_chunks += [chunk] * size
        return chunks


def _split_heads(scalars: Tensor, head_shape: tuple[int, int]) -> Tensor:
    return scalars.reshape(len(scalars), *head_shape, 1)


def _exponentiate(log_decay: Tensor) -> Tensor:
    return torch.threshold_(log_decay, _MIN_LOG_DECAY, -torch.inf).exp_()
