"""Where one engine's workers go on a Ray cluster. This is arithmetic, and imports no Ray."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from minivllm.config.parallel import ParallelConfig
from minivllm.executor.launcher import Seat


@dataclass(frozen=True)
class Bundles:
    """Ray keeps a bundle on one node. A tensor-parallel group is one bundle, or several whole."""

    count: int
    workers: int  # in each
    units: int  # GPUs or CPUs for each worker


@dataclass(frozen=True)
class Place:
    """What an actor found where Ray put it."""

    node: str
    host: str
    node_units: int  # of the whole node, as Ray counts them
    cores: int
    gpu: str | None  # as CUDA_VISIBLE_DEVICES names it


def plan_bundles(
    nodes: Sequence[int], parallel: ParallelConfig, replicas: int, units: int | None
) -> Bundles | None:
    """The largest that leave room for all replicas, on nodes with these numbers of units.

    Without `units`, each worker gets as many as can be given to all.
    """
    tp = parallel.tensor_parallel_size
    for workers in (size for size in range(tp, 0, -1) if tp % size == 0):
        for each in [units] if units else range(max(nodes, default=0), 0, -1):
            room = sum(node // (workers * each) for node in nodes) * workers
            if room >= parallel.world_size * replicas:
                return Bundles(parallel.world_size // workers, workers, each)
    return None


def assign_seats(places: Sequence[Place], units: int, replicas: int) -> list[tuple[Seat, str]]:
    """For each rank, its seat and its CUDA_VISIBLE_DEVICES."""
    seats = []
    for rank, place in enumerate(places):
        local = [other for other, there in enumerate(places) if there.node == place.node]
        # Memory is divided among as many workers as the other replicas could bring.
        most = min(place.node_units // units, len(places) * replicas)
        sharers = len(local) if replicas == 1 else most
        threads = max(1, place.cores * units // place.node_units)  # Ray counts hyperthreads
        threads = threads if place.gpu else min(threads, units)
        index = local.index(rank)
        # NCCL uses NVLink only between cards that both processes see.
        visible = ",".join(filter(None, (places[other].gpu for other in local)))
        seats.append((Seat(place.host, index, sharers, gpu=index, num_threads=threads), visible))
    return seats
