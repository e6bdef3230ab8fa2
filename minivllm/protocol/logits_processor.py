"""vLLM's interface for custom logits processors. The names are public."""

from __future__ import annotations

import abc
import enum
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from minivllm.protocol.sampling_params import SamplingParams

if TYPE_CHECKING:
    from torch import Tensor

_Entry = TypeVar("_Entry")
# A per-request processor maps (output ids, logits) or (prompt ids, output ids, logits) to logits.
RequestLogitsProcessor = Callable[..., "Tensor"]
# An added request is (row, params, prompt ids, output ids). The engine appends to the output ids.
AddedRequest = tuple[int, SamplingParams, list[int], list[int]]


class MoveDirectionality(enum.Enum):
    UNIDIRECTIONAL = enum.auto()
    SWAP = enum.auto()


@dataclass(frozen=True)
class BatchUpdate:
    """Changes to the batch's rows. Apply them in order: removed, then added, then moved."""

    batch_size: int
    removed: Sequence[int]
    added: Sequence[AddedRequest]
    moved: Sequence[tuple[int, int, MoveDirectionality]]  # a move is (from row, to row, direction)


class LogitsProcessor(abc.ABC):
    """One instance serves all requests. See docs/sampling.md."""

    @classmethod  # noqa: B027
    def validate_params(cls, sampling_params: SamplingParams) -> None:
        """Raise a ValueError to reject a request."""

    @abc.abstractmethod
    def __init__(self, vllm_config: Any, device: Any, is_pin_memory: bool) -> None: ...

    @abc.abstractmethod
    def update_state(self, batch_update: BatchUpdate | None) -> None:
        """Called before each `apply`, with None if the batch has not changed."""

    @abc.abstractmethod
    def apply(self, logits: Tensor) -> Tensor:
        """Process float32 logits [batch_size, vocab_size], which may be changed in place."""

    @abc.abstractmethod
    def is_argmax_invariant(self) -> bool:
        """True if the processor never changes the argmax. It then runs after the temperature,
        and is skipped while every request is greedy."""


class AdapterLogitsProcessor(LogitsProcessor):
    """Wraps one function per request. A function that raises fails only its own request."""

    def __init__(self, vllm_config: Any, device: Any, is_pin_memory: bool) -> None:
        self.req_info: dict[int, Callable[[Tensor], Tensor]] = {}  # each batch row's processor
        self.row_errors: dict[int, Exception] = {}

    @abc.abstractmethod
    def new_req_logits_processor(self, params: SamplingParams) -> RequestLogitsProcessor | None:
        """The request's function, or None if it needs none."""

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        process_dict_updates(self.req_info, batch_update, self._bind)

    def apply(self, logits: Tensor) -> Tensor:
        for row, function in self.req_info.items():
            try:
                logits[row] = function(logits[row])
            except Exception as error:
                self.row_errors[row] = error
        return logits

    def _bind(
        self, params: SamplingParams, prompt_ids: list[int], output_ids: list[int]
    ) -> Callable[[Tensor], Tensor] | None:
        try:
            function = self.new_req_logits_processor(params)
            return None if function is None else bind_token_ids(function, prompt_ids, output_ids)
        except Exception as error:
            cause = error

        def fail(logits: Tensor) -> Tensor:
            raise cause

        return fail


def bind_token_ids(
    function: RequestLogitsProcessor, prompt_ids: list[int], output_ids: list[int]
) -> Callable[[Tensor], Tensor]:
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    if sum(parameter.default is parameter.empty for parameter in parameters) == 3:
        return lambda logits: function(prompt_ids, output_ids, logits)
    return lambda logits: function(output_ids, logits)


def process_dict_updates(
    req_entries: dict[int, _Entry],
    batch_update: BatchUpdate | None,
    new_state: Callable[[SamplingParams, list[int], list[int]], _Entry | None],
) -> bool:
    """Apply a batch update to a dict keyed by row. Returns whether the dict changed."""
    if batch_update is None:
        return False
    changed = False
    for row in batch_update.removed:
        changed |= req_entries.pop(row, None) is not None
    for row, *request in batch_update.added:
        changed |= req_entries.pop(row, None) is not None
        if (entry := new_state(*request)) is not None:  # type: ignore[arg-type]
            req_entries[row], changed = entry, True
    for source, target, direction in batch_update.moved:
        moving, displaced = req_entries.pop(source, None), req_entries.pop(target, None)
        changed |= moving is not None or displaced is not None
        if moving is not None:
            req_entries[target] = moving
        if displaced is not None and direction is MoveDirectionality.SWAP:
            req_entries[source] = displaced
    return changed
