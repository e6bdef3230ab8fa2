"""HeadProposer: drafts with one extra layer, which reads the target's hidden states.

At position p a head takes a state, and the token at p + 1. It gives the logits of the token at
p + 2, and the state of p + 1. Where the target has run, the state comes from the target instead.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels.step_layout import StepLayout
from minivllm.kernels.types import ForwardBatch
from minivllm.models.eagle3 import Eagle3Head
from minivllm.models.mtp import MTPHead
from minivllm.protocol.cache import KVCacheSpec
from minivllm.protocol.step import SchedulerOutput
from minivllm.spec_decode.draft_model import ModelProposer
from minivllm.spec_decode.proposer import Draft
from minivllm.spec_decode.runner import Runner


class HeadProposer(ModelProposer):
    """The head's KV is one more layer in the target's blocks, so it is cached and moved with them.

    The target's hidden states are lost after each step, so the head's KV is written in every step,
    even one without draft tokens.
    """

    model: Eagle3Head | MTPHead
    num_taps = 1  # how many of the target's hidden states the head reads

    def __init__(self, runner: Runner, **fields: Any) -> None:
        super().__init__(runner, **fields)
        self.kv_modules = [self.model]

    def tap(self, index: int, x: Tensor, residual: Tensor | None = None) -> None:
        """Save one of the target's hidden states, from a forward hook. Graphs capture it too."""
        self.runner.kernels.write_sum(self._tapped[: x.shape[0], index], x, residual)

    def follow(self, layout: StepLayout) -> None:
        inputs, counts = self.runner.inputs, np.diff(layout.query_start)
        step = SchedulerOutput(slots=layout.slots.tolist(), num_new_tokens=counts.tolist())
        step.num_computed_tokens = (layout.seq_lens - counts).tolist()
        inputs.prepare(step, shift=1)
        batch = inputs.batch(layout.num_tokens, len(layout.slots), layout.max_query_len)
        self._projected = self.model.project(self._tapped[: layout.num_tokens].flatten(1))
        self.model.write_kv(batch, self._projected)

    def observe(self, layout: StepLayout, last_rows: NDArray[np.integer]) -> None:
        slots, rows = self.runner.transfer.upload_all(layout.slots.astype(np.int64), last_rows)
        if self.is_on_device and layout.num_drafts is not None:
            rows += self.runner.inputs.accepted[slots]
        self._latest.index_copy_(0, slots, self._projected[rows])
        del self._projected

    def backlog(self, draft: Draft) -> float:
        longest = draft.end + draft.drafts_in_flight + draft.room
        return math.inf if longest > self.model_config.max_model_len else 0

    def extend(self, drafts: list[Draft]) -> None:
        """Writes KV from predicted hidden states, which `follow` replaces with the target's."""
        count = len(drafts)
        layout = self.prepare(drafts, [draft.end - 2 for draft in drafts], [1] * count, shift=1)
        rows = self.runner.transfer.upload(layout.slots.astype(np.int64))
        torch.index_select(self._latest, 0, rows, out=self._states[:count])
        hidden = self._forward(layout)[:count]
        self._latest.index_copy_(0, rows, self._states[:count])
        self.sample_next(drafts, layout, self.model.compute_logits(hidden))

    def _run_model(self, batch: ForwardBatch) -> Tensor:
        return self.model(batch, self._states[: len(batch.token_ids)])

    def plan_kv_cache(self, spec: KVCacheSpec) -> KVCacheSpec:
        return replace(spec, lookahead=1)

    def initialize(self) -> None:
        runner, head, info = self.runner, self.model, self.runner.info
        head.set_max_length(info.max_model_len)
        kernels, tokens = runner.kernels, info.max_num_batched_tokens
        zeros = functools.partial(torch.zeros, dtype=kernels.dtype, device=kernels.device)
        self._tapped = zeros(tokens, self.num_taps, runner.model.shape.hidden_size)
        self._latest = zeros(info.max_num_seqs, head.shape.hidden_size)  # slot -> last hidden state
        self._states = zeros(tokens, head.shape.hidden_size)  # the head's input hidden states
