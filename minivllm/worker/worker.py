"""Worker: picks the device, loads the model onto it, and decides how much can run there.

It is also what `collective_rpc` calls, and what `--worker-extension-cls` adds methods to.
"""

from __future__ import annotations

import logging
import os
import pkgutil
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from minivllm.config import VllmConfig
from minivllm.config.units import format_bytes
from minivllm.kernels.cpu import CpuKernels
from minivllm.kernels.ranks import Ranks
from minivllm.loading.loader import without_unusable_head
from minivllm.loading.weight_cache import CachedWeights
from minivllm.models.causal_lm import CausalLM
from minivllm.protocol.control import Shapes, WeightState
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.errors import ConfigError, RequestError
from minivllm.protocol.step import SchedulerOutput
from minivllm.worker.capacity import plan_capacity
from minivllm.worker.kernel_libraries import log_libraries
from minivllm.worker.model_runner import Stepper
from minivllm.worker.pipeline_stage import PipelineStage
from minivllm.worker.selection import create_runner
from minivllm.worker.share import default_threads, own_cores, pin
from minivllm.worker.weights.sleep import Sleeper
from minivllm.worker.weights.store import WeightStore

if TYPE_CHECKING:
    from minivllm.worker.kv_transfer.connector import WorkerKVConnector

logger = logging.getLogger(__name__)


class Worker:
    _connector: WorkerKVConnector | None = None
    _cached: CachedWeights | None = None
    _extension_methods: Sequence[str] = ()

    def __init__(self, config: VllmConfig, ranks: Ranks | None = None) -> None:
        started = time.monotonic()
        self.rank, self.local_rank = config.parallel_config.rank, config.parallel_config.local_rank
        self.vllm_config = config = without_unusable_head(config)
        model_config = config.model_config
        self.runner = self.model_runner = create_runner(config)  # vLLM calls it `model_runner`
        self.runner.kernels.ranks = ranks or Ranks()
        self.device = self.runner.kernels.device
        size = self.runner.count_weight_bytes()  # the config gives the size before any download
        self.runner.check_room_for_weights(size)
        self.runner.set_model(self.runner.build_model())
        model = self.runner.model
        log_libraries(model, config)
        self._cached = CachedWeights.create(model, model_config, self.runner.kernels, config)
        self._weights = WeightStore(model, model_config, self.device, self._cached)
        if self.runner.drafter:
            self.runner.drafter.proposer.load_weights()
        self._sleeper = Sleeper(self.runner)
        self.runner.model.load_weights = self.load_weights
        speculation = config.speculative_config
        draft = speculation and speculation.draft_model_config
        name = speculation and speculation.draft_name
        logger.info(
            "Loaded %s: %s in %s%s, %.1f s",
            model_config.model,
            format_bytes(size),
            model_config.quantization or model_config.dtype,
            f" with {name} in {draft.quantization or draft.dtype}" if draft else "",
            time.monotonic() - started,
        )

    def plan_capacity(self) -> EngineInfo:
        return plan_capacity(self.runner)

    def initialize(self, info: EngineInfo) -> None:
        self.runner.initialize(info)
        self.runner.capture_graphs()
        if self.vllm_config.kv_transfer_config:
            from minivllm.worker.kv_transfer.connector import WorkerKVConnector

            self._connector = WorkerKVConnector(self.runner, self._weights, self.rank)
        self.stepper: Stepper = self._connector or self.runner
        if self.runner.kernels.ranks.pp_size > 1:
            self.stepper = PipelineStage(self.runner, self.stepper)
        logger.info(
            "Device: %s. Kernels: %s. A step: up to %s tokens. "
            "KV cache: %s tokens (%s), enough for %.1f requests of %s",
            info.device_name,
            info.kernels,
            f"{info.max_num_batched_tokens:,}",
            f"{info.kv_cache_tokens:,}",
            format_bytes(info.kv_cache_bytes),
            info.kv_cache_tokens / info.max_model_len,
            f"{info.max_model_len:,}",
        )

    def propose_drafts(self, step: SchedulerOutput) -> dict[int, list[int]]:
        return (self._connector or self.runner).propose_drafts(step)

    def shutdown(self) -> None:
        if self._connector:
            self._connector.shutdown()
        if self._cached:
            self._cached.close()
        if hasattr(self, "runner"):
            runner = self.runner
            vars(self).clear()
            runner.shutdown()

    def run_method(
        self, method: str | Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if isinstance(method, str):
            return getattr(self, method)(*args, **kwargs)
        return method(self, *args, **kwargs)

    def add_lora(self, digest: str, start: int, pieces: Iterable[Any]) -> None:
        assert self.runner.adapters
        is_awake = not any(map(self._sleeper.is_asleep, ("weights", "kv_cache")))
        self.runner.adapters.add(digest, start, pieces, is_awake=is_awake)

    def remove_loras(self, digests: Iterable[str]) -> None:
        assert self.runner.adapters
        self.runner.adapters.remove(digests)

    def share_cpus(self, num_sharers: int) -> None:
        """Leave room on the CPU's cores for other busy models, so many in all with this one."""
        if isinstance(kernels := self.runner.kernels, CpuKernels):
            share = default_threads(self.vllm_config) // num_sharers
            kernels.limit_threads(share if num_sharers > 1 else None)

    def share_machine(self, num_replicas: int, cores: list[list[int]], num_usable: int) -> None:
        """Take this worker's share of the CPU's cores anew, as the replicas have changed."""
        parallel = replace(self.vllm_config.parallel_config, data_parallel_size_local=num_replicas)
        index, count = parallel.machine_share
        pin(own_cores(index, count, cores, num_usable) or cores)
        threads = max(1, num_usable // count)
        torch.set_num_threads(threads)
        if isinstance(kernels := self.runner.kernels, CpuKernels):
            kernels.limit_threads(threads)

    def flush_to_disk(self) -> None:
        if self._connector:
            self._connector.flush()
        if self._cached:
            self._cached.flush()
        if self.runner.drafter:
            self.runner.drafter.proposer.flush_weights()

    def clear_stored_kv(self) -> None:
        if self._connector:
            self._connector.clear()

    def sleep(self, level: int) -> None:
        if level == 2:
            if self._cached:  # waking up captures the graphs again
                self._cached.detach(keep=False)
            if self.runner.adapters:
                self.runner.adapters.mark_weights_modified()
            self._weights.discard()
        self._sleeper.sleep(keep_weights=level == 1)

    def wake_up(self, tags: frozenset[str]) -> None:
        self._sleeper.wake_up(tags)
        if not any(map(self._sleeper.is_asleep, ("weights", "kv_cache"))):
            self._weights.reload_discarded()

    def reload_weights(self, weights_path: str | os.PathLike[str] | None = None) -> None:
        self._awake_weights().reload(None if weights_path is None else os.fspath(weights_path))

    def expect_weights(self, shapes: Shapes) -> None:
        self._awake_weights().expect(shapes)

    def write_weights(self, tensors: Mapping[str, Tensor] | bytes) -> None:
        if isinstance(tensors, bytes):
            from safetensors import SafetensorError
            from safetensors.torch import load

            try:
                tensors = load(tensors)
            except SafetensorError as error:
                raise RequestError(f"The weights are not a safetensors file: {error}.") from None
        self._awake_weights().write(tensors)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Write named tensors one at a time, as worker extensions do. Returns their names."""
        names = set()
        for name, tensor in weights:
            self.write_weights({name: tensor})
            names.add(name)
        return names

    def get_model(self) -> CausalLM:
        self._awake_weights().reload_discarded()
        if self._connector:
            self._connector.mark_weights_modified()
        return self.runner.model

    def apply_model(self, func: Callable[[CausalLM], Any]) -> Any:
        return func(self.get_model())

    def get_weight_state(self) -> WeightState:
        return self._weights.state

    def restore_weight_state(self, state: WeightState) -> None:
        self._weights.restore(state)

    def _awake_weights(self) -> WeightStore:
        """The weights, ready to be changed."""
        if self._sleeper.is_asleep("weights"):
            raise RequestError("The weights are asleep. Call wake_up(tags=['weights']) first.")
        if self._cached and self._cached.detach(keep=True):
            self._sleeper.recapture_graphs()
        if self.runner.adapters:
            self.runner.adapters.mark_weights_modified()
        return self._weights

    def public_methods(self) -> list[str]:
        """The methods that a client may call by name, with `collective_rpc`."""
        return ["reload_weights", *self._extension_methods]


def create_worker(config: VllmConfig, ranks: Ranks | None = None) -> Worker:
    """A Worker, or with --worker-extension-cls, an instance of a subclass of both classes."""
    if not (path := config.parallel_config.worker_extension_cls):
        return Worker(config, ranks)
    try:
        extension = pkgutil.resolve_name(path)
        names = [name for name in dir(extension) if not name.startswith("__")]
        methods = [name for name in names if name[0] != "_" and callable(getattr(extension, name))]
        extended = type("Worker", (Worker, extension), {"_extension_methods": methods})
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise ConfigError(
            f"--worker-extension-cls {path} is not a class that can be imported: {error}. "
            "Write it as module.Class, with the module on PYTHONPATH."
        ) from error
    if taken := [name for name in names if hasattr(Worker, name)]:
        raise ConfigError(f"{path} has {taken[0]}, which the worker has too. Rename it.")
    return extended(config, ranks)
