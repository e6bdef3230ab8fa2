"""GPUModelRunner: profiles GPU memory, replays CUDA graphs, and never syncs in a step."""

from __future__ import annotations

import gc
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from minivllm.config import CUDAGraphMode, VllmConfig
from minivllm.config.units import format_bytes
from minivllm.kernels.reference import Kernels
from minivllm.kernels.step_layout import StepLayout
from minivllm.kernels.types import ForwardBatch
from minivllm.layers.attention import Attention
from minivllm.layers.sparse_attention import SparseAttention
from minivllm.loading.build import build_on_meta
from minivllm.models.causal_lm import CausalLM
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.errors import ConfigError
from minivllm.protocol.step import ModelRunnerOutput, PendingOutput, SchedulerOutput, TokenMasks
from minivllm.worker.gpu.cascade import Cascade
from minivllm.worker.gpu.compiled_model import CompiledModel
from minivllm.worker.gpu.cuda_device import CudaDevice
from minivllm.worker.gpu.dummy_steps import dummy_steps
from minivllm.worker.gpu.graphs import GraphSizes, StepGraphs
from minivllm.worker.gpu.pinned_transfer import PinnedTransfer
from minivllm.worker.inputs.media import media_bytes
from minivllm.worker.model_runner import KVCacheRoom, ModelRunner
from minivllm.worker.weights.offload import build_offloaded, offloadable_bytes

logger = logging.getLogger(__name__)

DEFAULT_UTILIZATION = 0.92
# An estimate, as graphs are captured after the KV cache is sized. The log gives the true figure.
GRAPH_BYTES_PER_LAYER = 160 << 10  # the driver's memory per layer of each captured CUDA graph
MAX_OUTSIDE_BYTES = 2 << 30  # more growth during the profile is another program's, which starts too
CONTEXT_BYTES = 640 << 20  # an allowance for the CUDA context of each model's process


class GPUModelRunner(ModelRunner):
    is_asynchronous = True

    def __init__(self, config: VllmConfig, kernels: Kernels, gpu: CudaDevice) -> None:
        super().__init__(config, kernels, PinnedTransfer(gpu))
        self.gpu = gpu
        self.device_name = gpu.spec.name
        self.graphs: StepGraphs | None = None
        self._compiled: CompiledModel | None = None
        self._total, self._free_at_start = gpu.memory_bytes()
        self._share = config.cache_config.gpu_memory_utilization or DEFAULT_UTILIZATION
        self._compilation = config.compilation_config
        if type(kernels) is Kernels:  # the reference attention syncs to read lengths
            if self._compilation.cudagraph_mode not in (None, CUDAGraphMode.NONE):
                raise ConfigError(
                    "The reference kernels cannot run in CUDA graphs. Pass "
                    "-cc.cudagraph_mode NONE, or choose another --attention-backend."
                )
            self._compilation = replace(self._compilation, cudagraph_mode=CUDAGraphMode.NONE)

    def propose_drafts(self, step: SchedulerOutput) -> dict[int, list[int]]:
        with self.gpu.selected():
            return super().propose_drafts(step)

    def execute_model(self, step: SchedulerOutput) -> None:
        with self.gpu.selected():
            super().execute_model(step)

    def sample_tokens(self, masks: TokenMasks | None = None) -> PendingOutput:
        with self.gpu.selected():
            samples = self.kernels.ranks.is_last_stage and self.executed[0].samples.any()
            read_output = super().sample_tokens(masks)
            if samples:
                return read_output
            wait = self.gpu.record_event()

        def finish() -> ModelRunnerOutput:
            wait()  # with no token to wait for, the host would run ahead without a bound
            return read_output()

        return finish

    def forward(self, layout: StepLayout) -> Tensor:
        self.cascade.plan(layout)
        if self.graphs and (hidden := self.graphs.replay(layout)) is not None:
            return hidden
        batch = self.inputs.batch(layout.num_tokens, len(layout.slots), layout.max_query_len)
        if self._plan_attention:
            batch = replace(batch, attention_hook=self._plan_attention(layout, None))
        return self.run_model(self.cascade.attach(batch) if self.cascade.is_on else batch)

    def run_model(self, batch: ForwardBatch) -> Tensor:
        return (self._compiled or self.model)(batch)

    def start_timer(self) -> Callable[[], Callable[[], float]]:
        return super().start_timer() if self.gpu.is_simulated else self.gpu.start_timer()

    def graphed(self, forward: Callable[[ForwardBatch], Tensor]) -> Callable[[StepLayout], Tensor]:
        limits = self.info.max_num_seqs, self.info.max_num_batched_tokens
        sizes, eager = GraphSizes.plan(self._compilation, *limits), self.eager(forward)
        if not sizes.largest:
            return eager
        replay = StepGraphs(self.gpu, self.kernels, self.inputs, sizes, forward).replay
        return lambda layout: eager(layout) if (hidden := replay(layout)) is None else hidden

    # The start-up methods follow, in the order in which they are called.

    def check_room_for_weights(self, weight_bytes: int) -> None:
        self._weight_bytes = weight_bytes
        offload = " raise --cpu-offload-gb,"
        if wanted := self.config.device_config.cpu_offload_bytes:
            most = offloadable_bytes(build_on_meta(self.config.model_config, self.kernels.ranks))
            weight_bytes -= min(wanted, most)
            offload = offload if wanted < most else ""
        room = min(int(self._share * self._total), self._free_at_start)
        if weight_bytes > room:
            is_shared = room == self._free_at_start and room < 0.9 * self._total
            remedy = "End its other programs" if is_shared else "Raise --gpu-memory-utilization"
            raise ConfigError(
                f"The weights need {format_bytes(weight_bytes)} on the {self.device_name}, and "
                f"{format_bytes(room)} is available. {remedy},{offload} or choose "
                "a smaller model."
            )

    def build_model(self) -> CausalLM:
        if not (wanted := self.config.device_config.cpu_offload_bytes):
            return super().build_model()
        model, moved = build_offloaded(super().build_model, self.kernels, self.gpu, wanted)
        self._weight_bytes -= moved
        return model

    def set_model(self, model: CausalLM) -> None:
        super().set_model(model)
        name, mode = type(model).__name__, self._compilation.cudagraph_mode
        if self.config.device_config.batch_invariant and not model.is_batch_invariant:
            raise ConfigError(f"{name} cannot honour --batch-invariant. Leave it out.")
        if not model.is_capturable:
            if mode not in (None, CUDAGraphMode.NONE) or self._compilation.mode:
                raise ConfigError(
                    f"{name} reads values on the host, so it runs neither in CUDA graphs nor in "
                    "torch.compile. Leave -O and -cc out."
                )
            self._compilation = replace(self._compilation, cudagraph_mode=CUDAGraphMode.NONE)
        if self._compilation.cudagraph_mode is None and self.kernels.pads_mixed_steps:
            self._compilation = replace(self._compilation, cudagraph_mode=CUDAGraphMode.FULL)
        if self.adapters and self._compilation.cudagraph_specialize_lora:
            self.adapters.variants = [True, False]

    def default_batch_limits(self) -> tuple[int, int]:
        if self.gpu.is_simulated and self._total < 4 << 30:
            return 16, 128  # the simulated GPU runs on Triton's interpreter, which is slow
        seqs, tokens = (1024, 8192) if self._total >= 70 << 30 else (256, 2048)
        return seqs, 2 * tokens if self.config.scheduler_config.offline else tokens

    def kv_cache_room(self, max_num_seqs: int, step_tokens: int, one_request: int) -> KVCacheRoom:
        allowed = int(self._share * self._total) - self._weight_bytes
        free = min(self.gpu.memory_bytes()[1], self._free_at_start - self._weight_bytes)
        # Buffers grow with the context length, which cannot exceed what the KV cache holds.
        length = self.config.model_config.max_model_len
        length = max(2, min(length, length * free // one_request))
        if group := self.kernels.ranks.tp_group:  # all ranks must profile the same step sizes
            least = torch.tensor([length, max_num_seqs, step_tokens], device="cpu")
            group.allreduce(least, torch.distributed.ReduceOp.MIN).wait()
            length, max_num_seqs, step_tokens = least.tolist()
        trial = EngineInfo("", "", "", length, max_num_seqs, step_tokens, 1, 0, 0, 1)
        outside_before = self.gpu.bytes_outside_torch()
        try:
            steps, self._graph_bytes = self._profile(trial)
        except torch.OutOfMemoryError as error:
            raise ConfigError(
                f"A step of {step_tokens:,} tokens and {max_num_seqs:,} requests does not fit "
                "beside the weights. Lower --max-num-batched-tokens and --max-num-seqs, or pass "
                "--cpu-offload-gb."
            ) from error
        # Kernels are loaded, and NCCL allocates for larger messages, only once the steps have run.
        outside = min(max(0, self.gpu.bytes_outside_torch() - outside_before), MAX_OUTSIDE_BYTES)
        sizes = self._total, self._weight_bytes, steps, self._graph_bytes, outside
        logger.info(
            "GPU memory: %s. Weights: %s. Steps: %s. Graphs: %s. Outside torch: %s",
            *map(format_bytes, sizes),
        )
        reserved = steps + self._graph_bytes + outside
        reserved += media_bytes(self.config, self.model, self.kernels.dtype)
        remedy = "raise --gpu-memory-utilization, lower --max-num-seqs, or pass --cpu-offload-gb"
        free -= steps // 2  # leave a margin for fragmentation in torch's allocator
        is_fixed = self.config.cache_config.num_gpu_blocks is not None
        if self._free_at_start < self._share * self._total and not is_fixed:
            logger.warning(
                "Only %s of the GPU was free, which is less than --gpu-memory-utilization %s "
                "allows. Using what is free.",
                format_bytes(self._free_at_start),
                self._share,
            )
            remedy = "end the other programs on the GPU"
        other_bytes = self._weight_bytes + reserved + steps // 2 + CONTEXT_BYTES
        device_bytes = min(int(self._share * self._total), self._free_at_start)
        default = min(allowed, free) - reserved
        return KVCacheRoom(default, free - reserved, remedy, other_bytes, device_bytes)

    def initialize(self, info: EngineInfo) -> None:
        super().initialize(info)
        limits = info.max_num_seqs, info.max_num_batched_tokens
        layers = [m for m in self.model.modules() if isinstance(m, Attention) and m.is_held]
        drafts = self.config.speculative_config
        longest = 1 + (drafts.num_speculative_tokens if drafts else 0)
        decode_len = min([longest, *(self.kernels.decode_len(layer.spec) for layer in layers)])
        self._graph_sizes = GraphSizes.plan(self._compilation, *limits, decode_len)
        kv = self.kv_cache_spec, len(self.kv_cache)
        is_sparse = any(isinstance(m, SparseAttention) for m in self.model.modules())
        cascades = self.kernels.cascades and not is_sparse
        self.cascade = Cascade(info, *kv, self.inputs, self.transfer, cascades)
        self._plan_attention = self.kernels.attention_planner(
            ((layer.cache.group, layer.spec) for layer in layers),
            self.inputs.host_block_tables,
            self.kv_cache_spec.block_size,
            max(self._graph_sizes.decode, default=0),
            self.transfer,
        )

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        started, sizes = time.monotonic(), self._graph_sizes
        forward: Callable[[ForwardBatch], Tensor] = self.model
        if self._compilation.mode:
            forward = self._compiled = self._compiled or self._compile(has_graphs=sizes.largest > 0)
        if self.drafter:
            self.drafter.proposer.capture_graphs()
        self.gpu.dry_run(lambda: self.cascade.warm_up(forward))
        if sizes.largest:
            free = self.gpu.memory_bytes()[1]
            features = self.cascade, self.adapters, self._plan_attention
            self.graphs = StepGraphs(self.gpu, self.kernels, self.inputs, sizes, forward, *features)
            logger.info(
                "Captured %d graphs, for %d decode and %d mixed sizes: %s of the %s set aside",
                len(self.graphs),
                len(sizes.decode),
                len(sizes.mixed),
                format_bytes(free - self.gpu.memory_bytes()[1]),
                format_bytes(self._graph_bytes),
            )
        self.gpu.dry_run(self._run_dummy_steps)  # compile kernels now, so that no request waits
        logger.info("Warmed up in %.1f s", time.monotonic() - started)

    def release_graphs(self) -> None:
        self.graphs = None
        gc.collect()
        self.gpu.memory_bytes()

    def shutdown(self) -> None:
        gpu = self.gpu
        super().shutdown()
        gc.collect()
        gpu.memory_bytes()  # measuring the memory also empties torch's cache

    @torch.inference_mode()
    def _profile(self, trial: EngineInfo) -> tuple[int, int]:
        """The bytes that steps take with their buffers, and those that graphs will take."""

        def run_steps() -> None:
            self.initialize(trial)
            self._run_dummy_steps()

        steps, graphs = self.gpu.dry_run(run_steps), 0
        sizes = self._graph_sizes
        if tokens := sizes.largest:
            batch = self.inputs.batch(tokens, min(tokens, trial.max_num_seqs), tokens)
            pool = max(self.gpu.dry_run(lambda: self.model(batch)) for _ in self._lora_variants())
            count = sum(map(len, sizes.by_kind(self.cascade).values()))
            count *= len(self.model.shape.windows)
            count *= len(self.adapters.variants) if self.adapters else 1
            graphs = pool * 3 // 2 + count * GRAPH_BYTES_PER_LAYER  # shared buffers add half
            if self.drafter and self.drafter.proposer.relative_cost:
                graphs *= 2  # a draft model is narrower, but may have as many layers
        del self.inputs, self.sampler, self.prompt_logprobs, self.cascade
        del self.parts, self.input_parts, self.media, self._plan_attention
        self.gpu.memory_bytes()
        return steps, graphs

    def _run_dummy_steps(self) -> None:
        if self.audio:
            self.audio.warm_up()
        max_logprobs = self.config.model_config.max_logprobs
        sizes = self.info, self.model.shape.vocab_size, max_logprobs
        for _ in self._lora_variants():
            for step in dummy_steps(*sizes, self.drafter.proposer if self.drafter else None):
                self.execute_model(step)
                is_plain = step.admitted[0].request.params.logprobs is None
                self.sample_tokens(None if is_plain else TokenMasks([0], bytearray(b"\xff" * 4)))
                for slot in step.slots:
                    for part in self.parts:
                        part.release(slot)

    def _lora_variants(self) -> Iterator[None]:
        """Runs a loop's body with LoRA's kernels and without them, if steps can be either."""
        return self.adapters.each_variant() if self.adapters else iter([None])

    def _compile(self, *, has_graphs: bool) -> CompiledModel:
        backend = self._compilation.backend
        if backend == "inductor" and has_graphs and self.gpu.is_simulated:
            logger.info("A simulated GPU cannot capture generated code, so this only traces.")
            backend = "eager"
        compiled, most = CompiledModel(self.model, backend), self.info.max_num_batched_tokens
        batches = [self.inputs.batch(tokens, 1, tokens) for tokens in (most, 1)]
        for _ in self._lora_variants():
            compiled.compile(batches, self._compilation.cache_dir)
        return compiled
