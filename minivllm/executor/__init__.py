"""Executors: how EngineCore reaches the workers that hold the model."""

from minivllm.config import VllmConfig
from minivllm.executor.interface import Executor


def create_executor(config: VllmConfig) -> Executor:
    backend = config.parallel_config.distributed_executor_backend
    if backend == "uni":
        from minivllm.executor.uniproc import UniProcExecutor  # this late import loads torch

        return UniProcExecutor(config)
    from minivllm.executor.distributed import DistributedExecutor

    if backend == "ray":
        from minivllm.executor.ray.launcher import RayLauncher

        return DistributedExecutor(config, RayLauncher)
    from minivllm.executor.multiproc import MultiprocLauncher

    return DistributedExecutor(config, MultiprocLauncher)
