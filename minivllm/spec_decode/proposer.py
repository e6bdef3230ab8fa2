"""Proposer: the interface for drafting tokens. A rejected draft costs time, never correctness."""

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
    from minivllm.protocol.cache import KVCacheSpec
    from minivllm.protocol.core import EngineCoreRequest
    from minivllm.protocol.step import AdmittedRequest
    from minivllm.spec_decode.runner import Runner

__all__ = ["Draft", "Proposer"]

PENDING = -1  # stands for a draft token that so far is only in the device's token history


@dataclass(eq=False)
class Draft:
    """The draft tokens of one request. Public."""

    slot: int
    request: EngineCoreRequest
    context: list[int]  # the prompt and the output; the model has computed all but the last token
    room: int  # the maximum number of draft tokens; their KV blocks are already allocated
    token_ids: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    # Only a proposer on the device drafts behind a step in flight. That step adds this many tokens
    # to the context, and one more for each of its drafts that it accepts: the device's offset.
    tokens_in_flight: int = 0
    drafts_in_flight: int = 0

    def add(self, token_id: int, confidence: float = 1.0) -> None:
        """Append a token. `confidence` (0 to 1) need only rank tokens by acceptance rate.

        An EOS token or an id outside the vocabulary ends the draft, and is not appended.
        """
        request = self.request
        if token_id in request.eos_token_ids or not 0 <= token_id < request.vocab_size:
            self.room = len(self.token_ids)
        elif len(self.token_ids) < self.room:
            self.token_ids.append(token_id)
            self.confidences.append(confidence)

    @property
    def is_pending(self) -> bool:
        return bool(self.token_ids) and self.token_ids[0] == PENDING

    @property
    def end(self) -> int:
        """The position of the token that would be added next, less the device's offset."""
        return len(self.context) + self.tokens_in_flight + len(self.token_ids)

    def __getitem__(self, position: int) -> int:
        index = position - len(self.context)
        return self.context[position] if index < 0 else self.token_ids[index]


class Proposer(abc.ABC):
    """Created after the target, `runner.model`, is built. Only `extend` is required. Public."""

    relative_cost = 0.0  # the cost of `extend` as a fraction of a step, assumed until it is timed
    kv_modules: Sequence[nn.Module] = ()  # draft attention layers join the target's KV cache
    # Such a proposer needs none of a request's newest tokens on the host, so steps go on
    # overlapping. For a token that it writes to the device's history, a draft gets PENDING.
    is_on_device = False

    def __init__(self, runner: Runner) -> None:
        assert runner.config.speculative_config is not None
        self.runner, self.config = runner, runner.config.speculative_config

    @abc.abstractmethod
    def extend(self, drafts: list[Draft]) -> None:
        """Add a token to each draft, or several at no extra cost. A draft that gets none is done.

        Called just before the step that verifies the drafts, and again while more seem to pay off.
        """

    def backlog(self, draft: Draft) -> float:
        """The tokens to compute before this draft can begin; infinite if it is impossible."""
        return 0

    def follow(self, layout: StepLayout) -> None:  # noqa: B027
        """Launch work behind every step's sampling, before the host waits for its results."""

    def observe(self, layout: StepLayout, last_rows: NDArray[np.integer]) -> None:  # noqa: B027
        """Called after every step, once its sampled tokens are in `runner.inputs.history`.

        `last_rows` has each request's last accepted row. Later rows were rejected draft tokens.
        A proposer on the device must add `runner.inputs.accepted` to them, if the step had drafts.
        """

    def settle(self, drafts: list[Draft]) -> None:  # noqa: B027
        """Called with a step's drafts, once their contexts have that step's tokens."""

    def admit(self, admitted: AdmittedRequest) -> None: ...  # noqa: B027

    def release(self, slot: int) -> None: ...  # noqa: B027

    # Start-up hooks, in the order in which they are called, and then sleep mode.

    def plan_kv_cache(self, spec: KVCacheSpec) -> KVCacheSpec:
        """Return the target's KV cache spec, extended with the proposer's own needs."""
        return spec

    def load_weights(self) -> None: ...  # noqa: B027

    def flush_weights(self) -> None:  # noqa: B027
        """Wait until --cache-dir has the proposer's weights."""

    def initialize(self) -> None:  # noqa: B027
        """Called once `runner.info` and `runner.inputs` exist. On a GPU it is called twice."""

    def capture_graphs(self) -> None: ...  # noqa: B027

    def sleep(self) -> tuple[list[Tensor], list[Tensor]]:
        """Drop the graphs. Returns (weights to restore on wake-up, KV tensors to discard)."""
        return [], []
