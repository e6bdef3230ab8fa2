"""Executor: what EngineCore calls, wherever the workers run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from minivllm.protocol.cache import KVCacheSpec
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.step import PendingOutput, SchedulerOutput, TokenMasks


class Executor(Protocol):
    """Ready once constructed: the model is loaded and the cache is sized."""

    info: EngineInfo
    kv_cache_spec: KVCacheSpec
    death_fd: int | None  # the fd turns readable when a worker dies; None for an in-process worker

    def check_health(self) -> None:
        """Raises WorkerDiedError once a worker has died. So does any call that waits."""

    def propose_drafts(self, step: SchedulerOutput) -> dict[int, list[int]]:
        """Draft tokens for the step that is executed next.

        No other step may be in flight, unless `info.overlaps_drafts`.
        """

    def execute_model(self, step: SchedulerOutput) -> None:
        """Start the step's forward pass."""

    def sample_tokens(self, masks: TokenMasks | None = None) -> PendingOutput:
        """Start sampling the tokens of the step that was last executed."""

    def collective_rpc(
        self, method: str | Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Any]:
        """Call a method of each worker, or a function on each. Returns the results by rank."""

    def shutdown(self) -> None: ...
