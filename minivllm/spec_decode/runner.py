"""Runner: the part of the model runner that a proposer may use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from minivllm.config import VllmConfig
from minivllm.kernels.reference import Kernels
from minivllm.kernels.step_layout import StepLayout
from minivllm.kernels.transfer import Transfer
from minivllm.kernels.types import ForwardBatch
from minivllm.models.causal_lm import CausalLM
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.step import SchedulerOutput
from minivllm.sampling.sampler import Sampler

_Forward = Callable[[ForwardBatch], Tensor]


class Inputs(Protocol):
    """The target model's InputBatch. A draft model runs on the same slots and buffers."""

    history: Tensor  # [slots, max_model_len]: each slot's prompt and output
    accepted: Tensor  # [slots]: the draft tokens that the last check accepted, on a GPU
    host_block_tables: NDArray[np.int32]  # [KV groups, slots, blocks]

    def prepare(self, step: SchedulerOutput, shift: int = 0) -> StepLayout: ...

    def batch(self, num_tokens: int, num_seqs: int, max_query_len: int) -> ForwardBatch: ...

    def append_tokens(
        self,
        slots: NDArray[np.int32],
        positions: NDArray[np.int32],
        token_ids: Tensor,
        offsets: Tensor | None = None,
    ) -> None: ...

    def read_tokens(
        self, slots: NDArray[np.int32], positions: NDArray[np.int32], offsets: Tensor | None
    ) -> list[int]: ...


class Runner(Protocol):
    """`info`, `inputs` and `sampler` exist from `Proposer.initialize` on."""

    config: VllmConfig
    kernels: Kernels
    transfer: Transfer
    model: CausalLM  # the target model, which verifies the drafts
    info: EngineInfo
    sampler: Sampler
    is_asynchronous: bool  # whether a kernel launch returns before its work is done

    @property
    def inputs(self) -> Inputs: ...

    def start_timer(self) -> Callable[[], Callable[[], float]]:
        """Calling the result stops the timer. Calling that result waits, and gives the seconds."""

    def eager(self, forward: _Forward) -> Callable[[StepLayout], Tensor]:
        """A function that runs `forward` on the inputs of a step."""

    def graphed(self, forward: _Forward) -> Callable[[StepLayout], Tensor]:
        """Like `eager`, but the function replays a captured graph."""
