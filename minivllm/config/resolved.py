"""The frozen configs that the engine is handed. EngineArgs documents each field.

None stands for a value that depends on the device. The worker chooses those values and reports them
in an EngineInfo.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

from minivllm.config.cache_dir import CacheDirConfig
from minivllm.config.compilation import CompilationConfig
from minivllm.config.kv_transfer import KVTransferConfig
from minivllm.config.model import ModelConfig
from minivllm.config.options.json_keys import StructuredOutputsConfig
from minivllm.config.parallel import ParallelConfig
from minivllm.config.sharding import check_parallel_sizes
from minivllm.config.speculative import SpeculativeConfig
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.errors import ConfigError

UNTIMED_TOKENS = 256  # a CPU server's step, where none is timed. It is enough for any model.


@dataclass(frozen=True)
class CacheConfig:
    block_size: int
    enable_prefix_caching: bool
    gpu_memory_utilization: float | None
    kv_cache_memory_bytes: int | None
    cpu_kv_cache_bytes: int | None  # VLLM_CPU_KVCACHE_SPACE sets the KV cache size on a CPU only
    num_gpu_blocks: int | None  # the number of KV blocks, on any device despite vLLM's name
    cache_dtype: str = "auto"


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int | None
    max_num_batched_tokens: int | None
    enable_chunked_prefill: bool
    long_prefill_token_threshold: int
    policy: str
    async_scheduling: bool | None
    offline: bool
    stream_interval: int = 1
    shared_steps: bool = False  # short prompts share a step with a long one that is ahead of them
    # On a CPU, measured time sizes each step, up to max_num_batched_tokens. That field cannot say
    # so by being None, since a core that restarts is handed the settled value.
    timed_steps: bool = False


@dataclass(frozen=True)
class DeviceConfig:
    device: str
    attention_backend: str
    cpu_isa: str
    num_threads: int | None
    enforce_eager: bool  # CUDA graphs are off, because of --enforce-eager, -O0 or cudagraph_mode
    batch_invariant: bool
    cpu_offload_bytes: int
    disable_cascade_attn: bool = False
    gpu_timeout_seconds: int = 60
    max_threads: int | None = None  # a worker's threads, should the other replicas be removed
    linear_backend: str = "triton"
    moe_backend: str = "triton"
    gdn_prefill_backend: str = "triton"

    @property
    def kernel_libraries(self) -> dict[str, str]:
        """The flags that put a library in place of a Triton kernel, with their values."""
        chosen = {
            "--linear-backend": self.linear_backend,
            "--moe-backend": self.moe_backend,
            "--gdn-prefill-backend": self.gdn_prefill_backend,
        }
        return {flag: name for flag, name in chosen.items() if name != "triton"}

    @property
    def wants_cpu(self) -> bool:
        return self.device == "cpu" or (self.device, self.attention_backend) == ("auto", "cpu")


@dataclass(frozen=True)
class LoRAConfig:
    max_loras: int
    max_lora_rank: int
    max_cpu_loras: int


@dataclass(frozen=True)
class VllmConfig:
    model_config: ModelConfig
    cache_config: CacheConfig
    scheduler_config: SchedulerConfig
    device_config: DeviceConfig
    compilation_config: CompilationConfig
    parallel_config: ParallelConfig
    log_stats: bool
    lora_config: LoRAConfig | None = None
    speculative_config: SpeculativeConfig | None = None
    reasoning_parser: str | None = None
    structured_outputs_config: StructuredOutputsConfig = StructuredOutputsConfig()
    logits_processors: tuple[Any, ...] = ()  # logits processor classes, or their names
    logprobs_mode: str = "raw_logprobs"
    kv_transfer_config: KVTransferConfig | None = None
    cache_dir_config: CacheDirConfig | None = None
    trace: str | None = None

    def __post_init__(self) -> None:
        parallel, speculation = self.parallel_config, self.speculative_config
        check_parallel_sizes(self.model_config, parallel, parallel.layer_partition)
        if speculation and parallel.pipeline_parallel_size > 1:
            raise ConfigError(
                "--speculative-config needs each step's tokens before the next step starts, which "
                "would leave the stages of --pipeline-parallel-size idle. Leave one of them out, "
                "or use --tensor-parallel-size."
            )
        if speculation and speculation.method == "eagle3" and speculation.draft_model_config:
            dense = replace(parallel, enable_expert_parallel=False)
            check_parallel_sizes(speculation.draft_model_config, dense)
        if self.kv_transfer_config and "transcription" in self.model_config.supported_tasks:
            raise ConfigError(
                "KV offload or transfer does not serve speech models, whose KV is mostly that of "
                "the audio. Leave --kv-offloading-size and --kv-transfer-config out."
            )
        if self.kv_transfer_config and not self.cache_config.enable_prefix_caching:
            raise ConfigError(
                "KV offload or transfer extends the prefix cache, which is off by request or for "
                "this kind of model. Turn that on, or leave --kv-offloading-size and "
                "--kv-transfer-config out."
            )

    @property
    def writes_to_disk(self) -> bool:
        """Whether workers may have writes to finish before they end."""
        return bool(self.kv_transfer_config or self.cache_dir_config)

    def settled(self, info: EngineInfo) -> Self:
        """A copy with the device-dependent values that the worker chose."""
        return replace(
            self,
            model_config=replace(self.model_config, max_model_len=info.max_model_len),
            cache_config=replace(self.cache_config, num_gpu_blocks=info.num_blocks),
            scheduler_config=replace(
                self.scheduler_config,
                max_num_seqs=info.max_num_seqs,
                max_num_batched_tokens=info.max_num_batched_tokens,
                async_scheduling=info.max_steps_in_flight > 1,
                timed_steps=self.scheduler_config.timed_steps and info.device == "cpu",
            ),
            device_config=replace(self.device_config, device=info.device),
        )
