"""Proposer: whatever guesses tokens. A wrong guess costs time, and cannot change an answer."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor, nn

    from minivllm.kernels.step_layout import StepLayout
    from minivllm.protocol.core import EngineCoreRequest
    from minivllm.protocol.step import AdmittedRequest, KVCacheSpec
    from minivllm.spec_decode.runner import Runner

__all__ = ["Draft", "Proposer"]


@dataclass(eq=False)
class Draft:
    """The guess at one request's next tokens. Public."""

    slot: int
    request: EngineCoreRequest
    context: list[int]  # the prompt and the output; the model has computed all but the last token
    room: int  # the most tokens that it may have. Their KV blocks are in the slot's tables.
    token_ids: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)

    def add(self, token_id: int, confidence: float = 1.0) -> None:
        """`confidence`, from 0 to 1, need only be higher for tokens that are more often right.

        A token that cannot be drawn ends the draft, and so does one that nothing can follow.
        """
        request = self.request
        if token_id in request.eos_token_ids or not 0 <= token_id < request.vocab_size:
            self.room = len(self.token_ids)
        elif len(self.token_ids) < self.room:
            self.token_ids.append(token_id)
            self.confidences.append(confidence)

    @property
    def end(self) -> int:
        """The position of the token that would be added next."""
        return len(self.context) + len(self.token_ids)

    def __getitem__(self, position: int) -> int:
        index = position - len(self.context)
        return self.context[position] if index < 0 else self.token_ids[index]


class Proposer(abc.ABC):
    """Made once the target, `runner.model`, is built. Only `extend` must be given. Public."""

    relative_cost = 0.0  # of a call of `extend`, as a share of a step; a guess, until it is timed
    kv_modules: Sequence[nn.Module] = ()  # their attention layers join the target's KV cache

    def __init__(self, runner: Runner) -> None:
        assert runner.config.speculative_config is not None
        self.runner, self.config = runner, runner.config.speculative_config

    @abc.abstractmethod
    def extend(self, drafts: list[Draft]) -> None:
        """Add a token to each, or several if they cost no more. One that gets none is complete.

        It is called just before the step that checks them, and again while more seem to pay.
        """

    def backlog(self, draft: Draft) -> float:
        """The tokens that it must catch up on to begin this draft; infinite if it cannot."""
        return 0

    def observe(self, layout: StepLayout, last_rows: NDArray[np.integer]) -> None:  # noqa: B027
        """After every step, drafts or not, once its draws are in `runner.inputs.history`.

        `last_rows` has each request's last row that stays: those after it were wrong drafts.
        """

    def admit(self, admitted: AdmittedRequest) -> None: ...  # noqa: B027

    def release(self, slot: int) -> None: ...  # noqa: B027

    # Start-up, in the order of the calls, and sleep.

    def plan_kv_cache(self, spec: KVCacheSpec) -> KVCacheSpec:
        """The target's needs, and its own."""
        return spec

    def load_weights(self) -> None: ...  # noqa: B027

    def initialize(self) -> None:  # noqa: B027
        """`runner.info` and `runner.inputs` are there. On a GPU it is called twice."""

    def capture_graphs(self) -> None: ...  # noqa: B027

    def sleep(self) -> tuple[list[Tensor], list[Tensor]]:
        """Drop the graphs. Returns its weights, which come back, and its KV, which does not."""
        return [], []
