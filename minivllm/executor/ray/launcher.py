"""RayLauncher: has Ray place an actor for each rank, which runs the worker as its child.

Steps do not pass through Ray. It reserves the devices, and ends the actors with this process.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from minivllm.config import VllmConfig
from minivllm.config.options.secret import VARIABLE as SECRET
from minivllm.executor.launcher import LOOPBACK, OnExit
from minivllm.executor.multiproc import start_worker
from minivllm.executor.ray.placement import ActorInfo, Bundles, place_workers, plan_bundles
from minivllm.ipc.children import Child
from minivllm.protocol.errors import ConfigError
from minivllm.version import __version__
from minivllm.worker.host import usable_cores
from minivllm.worker.share import sizes_that_fit

try:
    import ray
    from ray._private.state import available_resources_per_node
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    from minivllm.executor.ray.cluster import Cluster
except ImportError as error:
    raise ConfigError(
        f"--distributed-executor-backend ray needs Ray ({error}): pip install 'minivllm[ray]'. "
        "On one machine, mp needs nothing more."
    ) from error

logger = logging.getLogger(__name__)

FREEING_SECONDS = 10  # Ray frees the resources of a dead engine within this time
FORWARDED = (SECRET, "HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "NCCL_", "TORCH_NCCL_")


class RayLauncher:
    def __init__(self, config: VllmConfig) -> None:
        self._config, self._actors = config, list[Any]()
        self._group: Any = None
        parallel, threads = config.parallel_config, config.device_config.num_threads
        self._timeout = parallel.distributed_timeout_seconds
        self._replicas = parallel.data_parallel_size_local
        wanted = parallel.world_size * self._replicas * (threads or 1)
        self._cluster = Cluster.join(max(usable_cores(), wanted), self._timeout)
        try:
            self._unit = self._choose_unit()
            bundles = self._reserve(1 if self._unit == "GPU" else threads)
            infos = self._place_actors(bundles)
        except BaseException:
            self.stop()
            raise
        self.host = ray.util.get_node_ip_address()
        logger.info("Ray placed the ranks on %s.", ", ".join(info.host for info in infos))
        if all(info.host == self.host for info in infos):
            self.host, infos = LOOPBACK, [replace(info, host=LOOPBACK) for info in infos]
        if self._unit == "GPU" and self._cluster and self._cluster.is_local and self._replicas > 1:
            # Each replica has a cluster of its own, which knows nothing of the others.
            named = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpus = named.split(",") if named else range(infos[0].node_units)
            ours = gpus[parallel.data_parallel_rank_local * len(infos) :]
            infos = [replace(info, gpu=str(ours[rank])) for rank, info in enumerate(infos)]
        placements = place_workers(infos, bundles.units, self._replicas)
        self.placements = [placement for placement, _ in placements]
        self._visible = [gpus for _, gpus in placements]

    def start(self, handshakes: Sequence[bytes], socket_folder: str, on_exit: OnExit) -> None:
        def report(rank: int, ended: Future[tuple[str, bool]]) -> None:
            lost = "was lost with its Ray actor or its node", True
            on_exit(rank, *(lost if ended.exception() else ended.result()))

        env = {name: value for name, value in os.environ.items() if name.startswith(FORWARDED)}
        env.pop("NCCL_SOCKET_IFNAME", None)  # network interface names differ between nodes
        for rank, actor in enumerate(self._actors):
            ended = actor.run.remote(handshakes[rank], socket_folder, env, self._visible[rank])
            ended.future().add_done_callback(functools.partial(report, rank))

    def stop(self) -> None:
        if self._group and ray.is_initialized():  # at exit, Ray may have shut down first
            with contextlib.suppress(ray.exceptions.RayError):
                # A worker's memory must be free before its device is given to another.
                ends = [actor.end.remote() for actor in self._actors]
                ray.wait(ends, num_returns=len(ends), timeout=FREEING_SECONDS)
                ray.util.remove_placement_group(self._group)  # removing the group ends its actors
        self._actors, self._group, self._cluster = [], None, None

    def _choose_unit(self) -> str:
        """GPU or CPU, by the cluster's resources, as this host may have no GPU itself."""
        options = self._config.device_config
        has_gpus = options.device == "cuda" or ray.cluster_resources().get("GPU")
        return "GPU" if has_gpus and not options.wants_cpu else "CPU"

    def _reserve(self, units: int | None) -> Bundles:
        """Reserve the best placement group. If other jobs block it, plan one for what is free."""
        parallel, deadline = self._config.parallel_config, time.monotonic() + self._timeout
        bundles = None
        while True:
            total = self._count([node["Resources"] for node in ray.nodes() if node["Alive"]])
            if not (bundles := bundles or plan_bundles(total, parallel, self._replicas, units)):
                raise self._refusal(total, units, self._replicas, "")
            bundle = {self._unit: float(bundles.workers * bundles.units)}
            self._group = ray.util.placement_group([bundle] * bundles.count, "PACK")
            if any(self._group.wait(1) for _ in range(FREEING_SECONDS)):
                return bundles
            ray.util.remove_placement_group(self._group)
            free = self._count(list(available_resources_per_node().values()))
            if not (bundles := plan_bundles(free, parallel, 1, units)):
                logger.warning("Waiting for %ss that others hold on the Ray cluster.", self._unit)
            if time.monotonic() > deadline:
                held = f" free after {self._timeout:g} s (--distributed-timeout-seconds)"
                raise self._refusal(free, units, 1, held)

    def _count(self, nodes: list[dict[str, float]]) -> list[int]:
        return [int(resources.get(self._unit, 0)) for resources in nodes]

    def _refusal(self, nodes: list[int], units: int | None, copies: int, held: str) -> ConfigError:
        size, each = self._config.parallel_config.world_size, units or 1
        room = sum(node // each for node in nodes) // copies
        replicas = f"{copies} replicas of " if copies > 1 else ""
        threads = f" (--num-threads {each})" if each > 1 else ""
        return ConfigError(
            f"{replicas}{size} workers need {size * copies * each} {self._unit}s{threads}, and "
            f"the Ray cluster's nodes have {' + '.join(map(str, nodes))}{held}. Add a node with "
            "`ray start --address`"
            + (f", or pass {sizes_that_fit(self._config, room)}." if room else ".")
        )

    def _place_actors(self, bundles: Bundles) -> list[ActorInfo]:
        """Ranks are ordered by node, this node first, so that neighbouring ranks share a node."""
        nodes = {node["NodeID"]: node for node in ray.nodes()}
        node_of = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        ours = ray.get_runtime_context().get_node_id()
        order = sorted(node_of, key=lambda bundle: (node_of[bundle] != ours, node_of[bundle]))
        by_rank = [bundle for bundle in order for _ in range(bundles.workers)]
        needs: dict[str, Any] = {"num_cpus": 0, f"num_{self._unit.lower()}s": bundles.units}
        needs["max_concurrency"] = 2
        actor_class: Any = ray.remote(**needs)(RayWorker)
        for bundle in by_rank:
            strategy = PlacementGroupSchedulingStrategy(self._group, bundle)
            self._actors.append(actor_class.options(scheduling_strategy=strategy).remote())
        replies = [actor.describe.remote() for actor in self._actors]
        ray.wait(replies, num_returns=len(replies), timeout=self._timeout)
        infos = []
        for rank, bundle in enumerate(by_rank):
            node = nodes[node_of[bundle]]
            host, units = node["NodeManagerAddress"], int(node["Resources"][self._unit])
            try:
                version, cores, gpu = ray.get(replies[rank], timeout=0)
                fault = version != __version__ and f"has minivllm {version}"
            except ray.exceptions.GetTimeoutError:
                fault = f"did not start in {self._timeout:g} s (--distributed-timeout-seconds)"
            except ray.exceptions.RayError as error:
                fault = f"did not start: {str(error).strip().splitlines()[-1].rstrip('.')}"
            if fault:
                raise ConfigError(
                    f"Worker {rank} (on {host}) {fault}. Each node needs minivllm {__version__} "
                    "in the environment from which `ray start` was run."
                )
            infos.append(ActorInfo(node["NodeID"], host, units, cores, gpu))
        return infos


class RayWorker:
    """The actor. The worker is its child process, so the actor responds even if that hangs."""

    _child: Child | None = None

    def describe(self) -> tuple[str, int, str | None]:
        return __version__, usable_cores(), next(map(str, ray.get_gpu_ids()), None)

    def run(
        self, handshake: bytes, socket_folder: str, env: dict[str, str], visible: str
    ) -> tuple[str, bool]:
        """The node's own environment variables win over the driver's."""
        env = {name: value for name, value in env.items() if name not in os.environ}
        env["CUDA_VISIBLE_DEVICES"] = visible
        self._child = start_worker(handshake, socket_folder, env)
        return self._child.wait()

    def end(self) -> None:
        if self._child:
            self._child.close()
