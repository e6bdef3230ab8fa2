"""DistributedExecutor: workers in other processes, wherever a launcher has put them."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from minivllm.config import VllmConfig
from minivllm.config.sampling import importable_names
from minivllm.executor import messages
from minivllm.executor.group import Replies, WorkerGroup
from minivllm.executor.launcher import Launcher, WorkerPlacement
from minivllm.ipc.children import finalizer
from minivllm.protocol.cache import KVCacheSpec
from minivllm.protocol.control import WeightState
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.errors import ConfigError, RequestError, WorkerDiedError
from minivllm.protocol.step import ModelRunnerOutput, PendingOutput, SchedulerOutput, TokenMasks
from minivllm.worker.share import common_capacity


class DistributedExecutor:
    def __init__(self, config: VllmConfig, make_launcher: Callable[[VllmConfig], Launcher]) -> None:
        config = replace(config, logits_processors=importable_names(config.logits_processors))
        try:
            messages.encode(config)
        except (OverflowError, UnicodeError, TypeError) as error:
            raise ConfigError(f"An option cannot be sent to the workers: {error}.") from error
        parallel, launcher = config.parallel_config, make_launcher(config)
        self._group = WorkerGroup(launcher, parallel.distributed_timeout_seconds)
        self._close = finalizer(self, _close, self._group, config.writes_to_disk)
        self._weights: WeightState | None = None
        # Outputs come from the first worker of the last pipeline stage.
        self._output_rank = parallel.world_size - parallel.tensor_parallel_size
        try:
            self._start(config, launcher.placements)
        except BaseException:
            self._group.close()
            raise
        self.death_fd: int | None = self._group.death_fd
        # On a GPU, launch the next step before the worker blocks on the last step's output.
        is_asynchronous = self.info.device != "cpu" or self.info.overlaps_drafts
        self._defers_output = is_asynchronous and parallel.pipeline_parallel_size == 1

    def _start(self, config: VllmConfig, placements: list[WorkerPlacement]) -> None:
        group = self._group
        group.start()
        port, *_ = self._values(group.ask(messages.Start(config, placements)), int, may_idle=True)
        group.wait(group.ask(messages.Join(port)), is_joining=True)
        loaded = group.ask(messages.Load())
        plans = self._values(loaded, tuple[EngineInfo, KVCacheSpec], may_idle=True)
        self.info = common_capacity([info for info, _ in plans])
        self.kv_cache_spec: KVCacheSpec = plans[0][1]  # ranks' KV specs differ only in byte sizes
        group.wait(group.ask(messages.Initialize(self.info)), may_idle=True)

    def check_health(self) -> None:
        self._group.check_health()

    def propose_drafts(self, step: SchedulerOutput) -> dict[int, list[int]]:
        return self._values(self._group.ask(messages.Propose(step)), dict[int, list[int]])[0]

    def execute_model(self, step: SchedulerOutput) -> None:
        self._group.tell(messages.Execute(step))

    def sample_tokens(self, masks: TokenMasks | None = None) -> PendingOutput:
        get_output = messages.GetOutput(self._group.tell(messages.Sample(masks)))
        asked = None if self._defers_output else self._group.ask(get_output)

        def wait() -> ModelRunnerOutput:
            replies = self._group.ask(get_output) if asked is None else asked
            outputs = self._values(replies, ModelRunnerOutput)
            output = outputs.pop(self._output_rank)
            for other in outputs[::-1]:  # an earlier pipeline stage's error causes a later one's
                output.errors |= other.errors
                output.kv_reports += other.kv_reports
            return output

        return wait

    def collective_rpc(
        self, method: str | Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Any]:
        if method != "get_weight_state":
            self._weights = None
            return self._call(method, args, kwargs, Any)
        # The weight state is read before every step, so it is cached to avoid an RPC each time.
        self._weights = self._weights or _merge(self._call(method, (), {}, WeightState))
        return [self._weights]

    def shutdown(self) -> None:
        self._close()

    def _call(self, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any], kind: Any) -> Any:
        try:
            command = messages.CollectiveRpc.of(method, args, kwargs)
        except (TypeError, OverflowError, msgspec.EncodeError) as error:
            raise RequestError(f"The call cannot reach the workers: {error}.", "method") from None
        return self._values(self._group.ask(command), kind, may_idle=True)

    def _values(self, asked: Replies, kind: Any, *, may_idle: bool = False) -> list[Any]:
        replies = self._group.wait(asked, may_idle=may_idle)
        for reply in replies:
            if reply.error:
                raise reply.error.rebuild()
        return [messages.decoder(kind)(reply.result) for reply in replies]


def _merge(states: list[WeightState]) -> WeightState:
    """Workers' weight states differ after a call that changed only some, or failed on some."""
    identities = dict.fromkeys(state.identity for state in states)
    joined = "".join(identities)
    return WeightState(
        joined if len(identities) == 1 else hashlib.sha256(joined.encode()).hexdigest()[:32],
        states[0].folder,
        frozenset().union(*(state.replaced for state in states)),
        frozenset().union(*(state.missing for state in states)),
    )


def _close(group: WorkerGroup, stores_kv: bool) -> None:
    with contextlib.closing(group), contextlib.suppress(WorkerDiedError):
        if stores_kv:
            group.wait(group.ask(messages.CollectiveRpc.of("flush_to_disk", (), {})))
