"""Partitioning of the prefix tree into ranges of requests that workers run independently.

A contiguous range of the depth-first order consists of whole subtrees. A partition boundary costs
only the common prefix of its two adjacent prompts, which is then computed twice.
"""

import numpy as np

from yeasayer.core.arrays import Ints

# Each partition is this fraction of the remaining tokens per worker (guided self-scheduling).
# The last partitions are therefore small, so that fast and slow workers finish together.
_REMAINING_FRACTION = 1 / 4
# A smaller partition would be dominated by underfilled batches, or by recomputing its prefix.
_MIN_TOKENS = 2048
_MIN_PREFIX_MULTIPLE = 8
_MAX_TOKENS = 1 << 18
# The relative deviation from the target size that is allowed for a shorter common prefix.
_SIZE_TOLERANCE = 1 / 4


def split_by_tokens(token_counts: Ints, prefix_lengths: Ints, worker_count: int) -> list[slice]:
    """Split a sequence of requests into contiguous partitions.

    `prefix_lengths` is each request's common prefix with the previous one, in tokens, and
    `token_counts` is its number of tokens after that prefix.
    """
    offsets = np.concatenate([[0], np.cumsum(token_counts)])
    total_tokens, boundary_costs = offsets[-1], np.append(prefix_lengths, 0)
    min_size = max(_MIN_TOKENS, _MIN_PREFIX_MULTIPLE * float(np.median(boundary_costs)))
    min_size = min(min_size, total_tokens / worker_count)
    partitions, start = [], 0
    while start < len(token_counts):
        remaining_tokens = total_tokens - offsets[start]
        size = min(_REMAINING_FRACTION * remaining_tokens / worker_count, _MAX_TOKENS)
        size = max(min_size, size)
        target, tolerance = offsets[start] + size, _SIZE_TOLERANCE * size
        first, last = np.searchsorted(offsets, [target - tolerance, target + tolerance])
        first = min(first, len(token_counts))
        ends = np.arange(first, min(max(last, first + 1), len(offsets)))
        end = int(ends[np.lexsort([abs(offsets[ends] - target), boundary_costs[ends]])[0]])
        partitions.append(slice(start, end))
        start = end
    return partitions
