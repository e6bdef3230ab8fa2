"""UniProcExecutor: one worker, in EngineCore's own process."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from minivllm.config import VllmConfig
from minivllm.protocol.step import PendingOutput, SchedulerOutput, TokenMasks
from minivllm.worker.share import check_machine, take_share
from minivllm.worker.worker import create_worker


class UniProcExecutor:
    death_fd: int | None = None

    def __init__(self, config: VllmConfig) -> None:
        if config.parallel_config.data_parallel_size_local > 1:
            check_machine(config)
            config = take_share(config, config.parallel_config.data_parallel_rank_local)
        self.worker = self.driver_worker = create_worker(config)  # driver_worker is vLLM's name
        self.info = self.worker.plan_capacity()
        self.kv_cache_spec = self.worker.runner.kv_cache_spec
        self.worker.initialize(self.info)

    def check_health(self) -> None:
        pass

    def propose_drafts(self, step: SchedulerOutput) -> dict[int, list[int]]:
        return self.worker.propose_drafts(step)

    def execute_model(self, step: SchedulerOutput) -> None:
        self.worker.stepper.execute_model(step)

    def sample_tokens(self, masks: TokenMasks | None = None) -> PendingOutput:
        return self.worker.stepper.sample_tokens(masks)

    def collective_rpc(
        self, method: str | Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Any]:
        return [self.worker.run_method(method, args, kwargs)]

    def shutdown(self) -> None:
        self.worker.shutdown()
