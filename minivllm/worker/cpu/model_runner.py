"""CPUModelRunner: sizes the KV cache from free RAM, and replays recorded C++ calls."""

from __future__ import annotations

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from minivllm.config import VllmConfig
from minivllm.config.resolved import UNTIMED_TOKENS
from minivllm.config.units import format_bytes
from minivllm.kernels.cpu import CpuKernels, native_module, why_missing
from minivllm.kernels.cpu_graph import NativeGraph, NotCapturableError
from minivllm.kernels.reference import Kernels
from minivllm.kernels.step_layout import StepLayout
from minivllm.kernels.transfer import Transfer
from minivllm.kernels.types import ForwardBatch
from minivllm.protocol.errors import ConfigError
from minivllm.worker import host
from minivllm.worker.model_runner import KVCacheRoom, ModelRunner

logger = logging.getLogger(__name__)

PROCESS_BYTES = 64 << 20  # what a forked core takes beside its tensors


class CPUModelRunner(ModelRunner):
    is_asynchronous = False

    def __init__(self, config: VllmConfig) -> None:
        super().__init__(config, _kernels_for(config), Transfer())
        self.device_name = f"CPU ({host.processor_name()})"
        self._graph: NativeGraph | None = None

    def forward(self, layout: StepLayout) -> Tensor:
        return self._graph.replay(layout.num_tokens) if self._graph else super().forward(layout)

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        if self.drafter:
            self.drafter.proposer.capture_graphs()
        self._graph = self._record(self.model)

    def graphed(self, forward: Callable[[ForwardBatch], Tensor]) -> Callable[[StepLayout], Tensor]:
        graph = self._record(forward)
        return (lambda layout: graph.replay(layout.num_tokens)) if graph else self.eager(forward)

    def _record(self, forward: Callable[[ForwardBatch], Tensor]) -> NativeGraph | None:
        """One recording serves every step, as a replay is told the true number of tokens."""
        if self.config.device_config.enforce_eager or not isinstance(self.kernels, CpuKernels):
            return None
        tokens = self.info.max_num_batched_tokens
        batch = self.inputs.batch(tokens, self.info.max_num_seqs, tokens)
        try:
            return NativeGraph(self.kernels, lambda: forward(batch))
        except NotCapturableError as error:
            logger.warning("Running eagerly, which is slower: %s", error)
            return None

    def release_graphs(self) -> None:
        self._graph = None

    def default_batch_limits(self) -> tuple[int, int]:
        # Unless steps are timed, a larger token budget stalls streams; see docs/performance.md.
        scheduler = self.config.scheduler_config
        return 256, 2048 if scheduler.offline or scheduler.timed_steps else UNTIMED_TOKENS

    def check_room_for_weights(self, weight_bytes: int) -> None:
        self._weight_bytes = weight_bytes
        total, available = self._memory_bytes()
        self._left_by_weights = available - weight_bytes
        remedy = "Free some memory, raise the container's limit, or choose a smaller model"
        if self.kernels.dtype is torch.float32:
            remedy += "; --dtype bfloat16 halves the need"
        share = self.config.cache_config.gpu_memory_utilization
        if share and share * total < available:
            available, remedy = int(share * total), "Raise --gpu-memory-utilization"
        if weight_bytes > available:
            raise ConfigError(
                f"There is too little memory: the weights need {format_bytes(weight_bytes)}, "
                f"and {format_bytes(available)} is available. {remedy}."
            )

    def kv_cache_room(self, max_num_seqs: int, step_tokens: int, one_request: int) -> KVCacheRoom:
        total, available = self._memory_bytes()
        available = min(available, self._left_by_weights)  # a dry run has not loaded the weights
        adapter_bytes = self.adapters.num_bytes if self.adapters else 0
        available -= adapter_bytes
        # A step needs float32 logits, twice over for raw logprobs, and one layer's activations.
        shape = self.model.shape
        step_bytes = 8 * max_num_seqs * shape.vocab_size
        width = self.model.num_streams * shape.hidden_size + shape.intermediate_size
        step_bytes += 16 * step_tokens * width
        available -= min(step_bytes, available // 2)
        cache = self.config.cache_config
        if cache.cpu_kv_cache_bytes:
            size, remedy = min(cache.cpu_kv_cache_bytes, available), "raise VLLM_CPU_KVCACHE_SPACE"
        else:
            parallel = self.config.parallel_config
            replicas = parallel.machine_share[1] // parallel.local_world_size
            size = max(available // (4 * replicas), min(one_request, int(0.9 * available)))
            remedy = "free some memory or raise the container's limit"
        device_bytes = int(0.9 * (self._left_by_weights + self._weight_bytes))
        if cache.gpu_memory_utilization:
            device_bytes = min(device_bytes, int(cache.gpu_memory_utilization * total))
            allowed = int(cache.gpu_memory_utilization * total) - self._weight_bytes
            if allowed < size:
                size, remedy = allowed, "raise --gpu-memory-utilization"
        other_bytes = self._weight_bytes + adapter_bytes + step_bytes + PROCESS_BYTES
        return KVCacheRoom(size, available, remedy, other_bytes, device_bytes)

    def _memory_bytes(self) -> tuple[int, int]:
        """This worker's share of the total and of the available memory."""
        parallel, (total, available) = self.config.parallel_config, host.memory_bytes()
        total //= parallel.machine_share[1]
        return total, min(total, available // parallel.local_world_size)


def _kernels_for(config: VllmConfig) -> Kernels:
    options = config.device_config
    dtype, cache_dtype = getattr(torch, config.model_config.dtype), config.cache_config.cache_dtype
    if options.attention_backend != "reference":
        if native := native_module(options.cpu_isa):
            threads = options.num_threads or host.usable_cores()
            if threads > (processors := sum(map(len, host.cores())) or threads):
                logger.warning(
                    "%d threads take turns on %d processors, which is slow. Lower --num-threads "
                    "or OMP_NUM_THREADS.",
                    *(threads, processors),
                )
            return CpuKernels(native, dtype, threads, cache_dtype, options.max_threads)
        missing, remedy = why_missing()
        if options.attention_backend == "cpu" or options.cpu_isa != "auto":
            raise ConfigError(f"{missing}. {remedy}.")
        logger.warning("%s, so it runs several times slower, on torch. %s.", missing, remedy)
    return Kernels(torch.device("cpu"), dtype, cache_dtype)
