"""Allocation of a cluster's CPUs and GPUs to workers."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from yeasayer.core.errors import InputError

NodeResources = Mapping[str, float]


class WorkerResources(NamedTuple):
    """The reservation of one worker. Ray gives the worker one thread for each CPU."""

    node_id: str
    cpu_count: int
    gpu_count: int


def allocate_worker_resources(
    nodes: Mapping[str, NodeResources], worker_count: int | None, device: str | None
) -> list[WorkerResources]:
    """Assign workers to nodes, and divide each node's resources equally among its workers.

    If `worker_count` is None, there is one worker for each GPU, or else for each node.
    """
    has_gpus = any(resources.get("GPU", 0) >= 1 for resources in nodes.values())
    unit = "GPU" if device == "cuda" or (device is None and has_gpus) else "CPU"
    capacities = {
        node_id: capacity
        for node_id, resources in nodes.items()
        if (capacity := int(resources.get(unit, 0)))
    }
    total_capacity = sum(capacities.values())
    if not total_capacity:
        raise InputError(
            f"The Ray cluster has no {unit}s. Add a node that has some, or choose another --device."
        )
    if worker_count is not None and worker_count > total_capacity:
        raise InputError(
            f"--workers {worker_count} needs one {unit} for each worker, but the Ray cluster has "
            f"{total_capacity:,}. Use --workers {total_capacity} or fewer, or add nodes."
        )
    counts: Counter[str] = Counter()
    if worker_count is None:
        counts.update(capacities if unit == "GPU" else [*capacities])
    for _ in range(worker_count or 0):
        # Choose the node on which this worker gets the largest allocation.
        counts[max(capacities, key=lambda key: capacities[key] / (counts[key] + 1))] += 1
    allocations = []
    for node_id, count in counts.items():
        cpu_count = int(nodes[node_id].get("CPU", 0)) // count
        gpu_count = capacities[node_id] // count if unit == "GPU" else 0
        if gpu_count:
            cpu_count = min(cpu_count, 1)
        allocations += [WorkerResources(node_id, cpu_count, gpu_count)] * count
    return allocations
