"""Where one engine's workers go on a Ray cluster. This is arithmetic, and imports no Ray."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from minivllm.config.parallel import ParallelConfig
from minivllm.executor.launcher import WorkerPlacement


@dataclass(frozen=True)
class Bundles:
    """Ray keeps a bundle on one node. A tensor-parallel group is a whole number of bundles."""

    count: int
    workers: int  # the number of workers in each bundle
    units: int  # the number of GPUs or CPUs for each worker


@dataclass(frozen=True)
class ActorInfo:
    """What an actor reports about the node on which Ray has placed it."""

    node: str
    host: str
    node_units: int  # the GPUs or CPUs of the whole node, as Ray counts them
    cores: int
    gpu: str | None  # the actor's GPU, as CUDA_VISIBLE_DEVICES names it


def plan_bundles(
    nodes: Sequence[int], parallel: ParallelConfig, replicas: int, units: int | None
) -> Bundles | None:
    """The largest bundles that leave room for all replicas. `nodes` has each node's units.

    Without `units`, each worker gets as many units as all workers can be given.
    """
    tp = parallel.tensor_parallel_size
    for workers in (size for size in range(tp, 0, -1) if tp % size == 0):
        for each in [units] if units else range(max(nodes, default=0), 0, -1):
            room = sum(node // (workers * each) for node in nodes) * workers
            if room >= parallel.world_size * replicas:
                return Bundles(parallel.world_size // workers, workers, each)
    return None


def place_workers(
    actors: Sequence[ActorInfo], units: int, replicas: int
) -> list[tuple[WorkerPlacement, str]]:
    """For each rank, its placement and its CUDA_VISIBLE_DEVICES."""
    placements = []
    for rank, actor in enumerate(actors):
        local = [other for other, there in enumerate(actors) if there.node == actor.node]
        # Memory is divided among as many workers as the other replicas could bring.
        most = min(actor.node_units // units, len(actors) * replicas)
        sharers = len(local) if replicas == 1 else most
        threads = max(1, actor.cores * units // actor.node_units)  # Ray counts hyperthreads as CPUs
        threads = threads if actor.gpu else min(threads, units)
        index = local.index(rank)
        # NCCL uses NVLink only between GPUs that both processes see.
        visible = ",".join(filter(None, (actors[other].gpu for other in local)))
        placements.append(
            (WorkerPlacement(actor.host, index, sharers, gpu=index, num_threads=threads), visible)
        )
    return placements
