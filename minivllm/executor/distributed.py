"""DistributedExecutor: workers in other processes, wherever a launcher has put them."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from minivllm.config import VllmConfig
from minivllm.config.sampling import importable_names
from minivllm.executor import messages
from minivllm.executor.group import Answers, WorkerGroup
from minivllm.executor.launcher import Launcher, Seat
from minivllm.protocol.control import WeightState
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.errors import ConfigError, RequestError, WorkerDiedError
from minivllm.protocol.step import (
    KVCacheSpec,
    ModelRunnerOutput,
    PendingOutput,
    SchedulerOutput,
    TokenMasks,
)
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
        self._close = weakref.finalize(self, _close, self._group, bool(config.kv_transfer_config))
        self._weights: WeightState | None = None
        self._speaker = parallel.world_size - parallel.tensor_parallel_size  # of the last stage
        try:
            self._start(config, launcher.seats)
        except BaseException:
            self._group.close()
            raise
        self.death_fd: int | None = self._group.death_fd
        # A GPU is best given its next step before its host waits for the results of the last.
        self._settles_late = self.info.device != "cpu" and parallel.pipeline_parallel_size == 1

    def _start(self, config: VllmConfig, seats: list[Seat]) -> None:
        group = self._group
        group.start()
        port, *_ = self._values(group.ask(messages.Start(config, seats)), int, may_idle=True)
        group.wait(group.ask(messages.Join(port)), is_joining=True)
        loaded = group.ask(messages.Load())
        plans = self._values(loaded, tuple[EngineInfo, KVCacheSpec], may_idle=True)
        self.info = common_capacity([info for info, _ in plans])
        self.kv_cache_spec: KVCacheSpec = plans[0][1]  # the others differ only in their bytes
        group.wait(group.ask(messages.Initialize(self.info)), may_idle=True)

    def check_health(self) -> None:
        self._group.check_health()

    def propose_drafts(self, step: SchedulerOutput) -> dict[int, list[int]]:
        return self._values(self._group.ask(messages.Propose(step)), dict[int, list[int]])[0]

    def execute_model(self, step: SchedulerOutput) -> None:
        self._group.tell(messages.Execute(step))

    def sample_tokens(self, masks: TokenMasks | None = None) -> PendingOutput:
        settle = messages.Settle(self._group.tell(messages.Sample(masks)))
        asked = None if self._settles_late else self._group.ask(settle)

        def wait() -> ModelRunnerOutput:
            answers = self._group.ask(settle) if asked is None else asked
            outputs = self._values(answers, ModelRunnerOutput)
            output = outputs.pop(self._speaker)
            for other in outputs[::-1]:  # an earlier stage's error is the cause of a later one's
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
        # It is asked before every step, and a round trip would empty the pipeline.
        self._weights = self._weights or _merge(self._call(method, (), {}, WeightState))
        return [self._weights]

    def shutdown(self) -> None:
        self._close()

    def _call(self, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any], kind: Any) -> Any:
        try:
            packed = msgspec.Raw(messages.encode((method, list(args), dict(kwargs))))
        except (TypeError, OverflowError, msgspec.EncodeError) as error:
            raise RequestError(f"The call cannot reach the workers: {error}.", "method") from None
        return self._values(self._group.ask(messages.Call(packed)), kind, may_idle=True)

    def _values(self, asked: Answers, kind: Any, *, may_idle: bool = False) -> list[Any]:
        answers = self._group.wait(asked, may_idle=may_idle)
        for answer in answers:
            if answer.error:
                name, text = answer.error
                if name in messages.CALL_ERRORS:
                    raise messages.CALL_ERRORS[name](text)
                raise RuntimeError(f"Worker {answer.rank} raised {name}: {text}")
        return [messages.decoder(kind)(answer.value) for answer in answers]


def _merge(states: list[WeightState]) -> WeightState:
    """They differ after a call that changed only some workers, or failed on some."""
    identities = dict.fromkeys(state.identity for state in states)
    joined = "".join(identities)
    return WeightState(
        joined if len(identities) == 1 else hashlib.sha256(joined.encode()).hexdigest()[:32],
        states[0].folder,
        frozenset().union(*(state.replaced for state in states)),
        frozenset().union(*(state.missing for state in states)),
    )


def _close(group: WorkerGroup, stores_kv: bool) -> None:
    try:
        if stores_kv and group.is_ours:
            flush = msgspec.Raw(messages.encode(("flush_stored_kv", [], {})))
            group.wait(group.ask(messages.Call(flush)))
    except WorkerDiedError:
        pass
    finally:
        group.close()
