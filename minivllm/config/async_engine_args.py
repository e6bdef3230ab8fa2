"""AsyncEngineArgs: options for an engine that runs each replica's core in a separate process."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from minivllm.config.checkpoint.content import hash_files
from minivllm.config.engine_args import EngineArgs
from minivllm.config.model import ModelConfig
from minivllm.config.options.option import absent, flag, from_attributes, operational
from minivllm.config.resolved import VllmConfig
from minivllm.config.sampling import importable_names
from minivllm.protocol.errors import ConfigError
from minivllm.version import __version__

_Config = TypeVar("_Config", bound=VllmConfig)
_BALANCER = "replicas behind a load balancer of their own (start separate servers instead)"


@dataclass(frozen=True)
class ReplicaConfig:
    """Where the replicas of a data-parallel engine run. AsyncEngineArgs documents each field."""

    start_rank: int = 0
    size_local: int | None = None
    address: str = "127.0.0.1"
    rpc_port: int = 29550
    join_timeout: float = 600.0

    @property
    def endpoint(self) -> str:
        host = self.address.strip("[]")
        return f"[{host}]:{self.rpc_port}" if ":" in host else f"{host}:{self.rpc_port}"

    def local_configs(self, config: _Config) -> dict[int, _Config]:
        """The config of each engine core on this machine, by data-parallel rank."""
        parallel, count = config.parallel_config, self.size_local
        count = parallel.data_parallel_size - self.start_rank if count is None else count
        parallel = replace(parallel, data_parallel_size_local=count)
        ranked = (replace(parallel, data_parallel_rank_local=index) for index in range(count))
        configs = (replace(config, parallel_config=each) for each in ranked)
        return dict(enumerate(configs, self.start_rank))


@dataclass(frozen=True)
class AsyncConfig(VllmConfig):
    """A VllmConfig plus the settings that only AsyncLLM reads. AsyncEngineArgs documents them."""

    max_core_restarts: int = 10
    core_freeze_timeout: float = 30.0
    core_step_timeout: float = 600.0
    otlp_traces_endpoint: str | None = None
    enable_log_requests: bool = False
    replica_config: ReplicaConfig = ReplicaConfig()


@dataclass(kw_only=True)
class AsyncEngineArgs(EngineArgs):
    """EngineArgs for AsyncLLM and the server. Public."""

    data_parallel_size_local: int | None = operational(
        None, "The replicas on this machine. The others join with --headless.", "-dpl", minimum=0
    )
    data_parallel_start_rank: int | None = operational(
        None, "With --headless, the rank of this machine's first replica.", "-dpr", minimum=0
    )
    data_parallel_address: str | None = operational(
        None, "Where the front end listens for headless engines. Default: 127.0.0.1.", "-dpa"
    )
    data_parallel_rpc_port: int | None = operational(
        None,
        f"The port on that address. Default: {ReplicaConfig.rpc_port}.",
        "-dpp",
        minimum=1,
        maximum=65535,
    )
    data_parallel_join_timeout: float = operational(
        ReplicaConfig.join_timeout,
        "Seconds that the front end and a headless engine wait for each other.",
    )
    data_parallel_backend: str = absent("this way of placing replicas", "mp", aliases=("-dpb",))
    data_parallel_rank: int | None = absent(_BALANCER, aliases=("-dpn",))
    data_parallel_hybrid_lb: bool = absent(_BALANCER, False, aliases=("-dph",))
    data_parallel_external_lb: bool = absent(_BALANCER, False, aliases=("-dpe",))

    enable_log_requests: bool = operational(False, "Log each request's id and parameters.")
    max_core_restarts: int = operational(
        AsyncConfig.max_core_restarts,
        "How often a dead engine core is restarted before the engine gives up. The count is reset "
        "once a core has served for ten minutes. Each replica and API server has this limit.",
        minimum=0,
    )
    core_freeze_timeout: float = operational(
        AsyncConfig.core_freeze_timeout,
        "Seconds after which a core that has work, but uses no CPU time, is restarted.",
    )
    core_step_timeout: float = operational(
        AsyncConfig.core_step_timeout,
        "Seconds after which a core that uses CPU time, but finishes no step, is restarted.",
    )
    otlp_traces_endpoint: str | None = operational(
        None, "An OpenTelemetry collector that gets a span for each request."
    )

    def create_engine_config(
        self, usage_context: Any = None, *, offline: bool = False
    ) -> AsyncConfig:
        shared = vars(super().create_engine_config(usage_context, offline=offline))
        for name in ("core_freeze_timeout", "core_step_timeout"):
            if not 0 < (seconds := getattr(self, name)) < math.inf:
                raise ConfigError(f"{flag(name)} must be above 0 seconds, got {seconds}.")
        args = self._with_plain_values()
        config = from_attributes(AsyncConfig, args, **shared, replica_config=args._replica_config())
        # Return the first local replica's config, so that a dry run plans with its share of memory.
        return next(iter(config.replica_config.local_configs(config).values()), config)

    def _replica_config(self) -> ReplicaConfig:
        size = self.data_parallel_size
        config = ReplicaConfig(
            self.data_parallel_start_rank or 0,
            self.data_parallel_size_local,
            self.data_parallel_address or ReplicaConfig.address,
            self.data_parallel_rpc_port or ReplicaConfig.rpc_port,
            self.data_parallel_join_timeout,
        )
        if (last := config.start_rank + max(0, (config.size_local or 0) - 1)) >= size:
            raise ConfigError(
                f"--data-parallel-size {size} has the ranks 0 to {size - 1}, and this machine "
                f"would run rank {last}. Raise it, or lower --data-parallel-size-local or "
                "--data-parallel-start-rank."
            )
        if not 0 < config.join_timeout < math.inf:
            raise ConfigError("--data-parallel-join-timeout must be above 0 seconds.")
        return config


def shared_settings(config: VllmConfig) -> dict[str, str]:
    """The settings that all replicas must share, under names that a user knows.

    They decide an answer, or which requests an engine core can run.
    """
    model, device, parallel = config.model_config, config.device_config, config.parallel_config
    lora, transfer = config.lora_config, config.kv_transfer_config
    settings = {
        "the version of minivllm": __version__,
        "the checkpoint": _checkpoint(model.without_mtp_file()),
        "the model's class": model.model_class,
        "suppress_tokens": model.suppressed_token_ids,
        "the pooler": model.pooling,
        "the use of images": model.multimodal_config.max_images > 0,
        "the KV connector": transfer and (transfer.kv_connector, transfer.kv_role),
        "--data-parallel-size": parallel.data_parallel_size,
        "--tensor-parallel-size": parallel.tensor_parallel_size,
        "--enable-expert-parallel": parallel.enable_expert_parallel,
        "--worker-extension-cls": parallel.worker_extension_cls,
        "--dtype": model.dtype,
        "--quantization": model.quantization,
        "--max-model-len": model.max_model_len,
        "--enable-prompt-embeds": model.multimodal_config.enable_prompt_embeds,
        "--kv-cache-dtype": config.cache_config.cache_dtype,
        "--attention-backend": device.attention_backend,
        "--cpu-isa": device.cpu_isa,
        "--batch-invariant": device.batch_invariant,
        "--enable-lora": lora is not None,
        "--max-lora-rank": lora and lora.max_lora_rank,
        "--lora-extra-vocab-size": model.extra_vocab_size,
        "--logits-processors": importable_names(config.logits_processors),
        "--logprobs-mode": config.logprobs_mode,
        "--scheduling-policy": config.scheduler_config.policy,
    }
    for name, value in model.hf_fields.items():
        if name not in ("_name_or_path", "transformers_version"):
            settings[f"{name} in config.json"] = value
    return {name: str(value) for name, value in settings.items()}


def _checkpoint(model: ModelConfig) -> str:
    """An identity of the weights, which is the same for a copy in another place."""
    source, folder = model.source, Path(model.source.name)
    if model.load_format == "dummy":
        return "random weights"
    if not source.is_local or folder.parent.name == "snapshots":  # a hub snapshot is one commit
        commit = folder.name if source.is_local else source.revision
        return " ".join([f"commit {commit}", *(source.gguf.all if source.gguf else ())])
    try:
        hashes = "".join(hash_files(model.checkpoint.weight_files()))
    except ConfigError:  # a front end without replicas of its own needs no weights
        return "no weights"
    return f"files {hashlib.sha256(hashes.encode()).hexdigest()[:16]}"
