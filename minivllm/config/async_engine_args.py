"""AsyncEngineArgs: the options of an engine whose core runs in a separate process."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from minivllm.config.engine_args import EngineArgs
from minivllm.config.options.option import flag, from_attributes, operational
from minivllm.config.replicas import ReplicaArgs, ReplicaConfig
from minivllm.config.resolved import VllmConfig
from minivllm.protocol.errors import ConfigError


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
class AsyncEngineArgs(ReplicaArgs, EngineArgs):
    """EngineArgs for AsyncLLM and the server. Public."""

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
        replicas = args._replica_config(args.data_parallel_size)
        config = from_attributes(AsyncConfig, args, **shared, replica_config=replicas)
        # Return the first local replica's config, so that a dry run plans with its share of memory.
        return next(iter(config.replica_config.local_configs(config).values()), config)
