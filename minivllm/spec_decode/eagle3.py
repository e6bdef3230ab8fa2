"""Drafts with an EAGLE-3 head, which reads the hidden states of a few of the target's layers."""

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
from minivllm.loading.loader import stored_names
from minivllm.models.causal_lm import CausalLM
from minivllm.models.eagle3 import Eagle3Head
from minivllm.models.gpt2 import GPT2LMHeadModel
from minivllm.models.llama import LlamaModel
from minivllm.protocol.cache import KVCacheSpec
from minivllm.protocol.errors import ConfigError
from minivllm.protocol.step import SchedulerOutput
from minivllm.spec_decode.draft_model import ModelProposer
from minivllm.spec_decode.proposer import Draft
from minivllm.spec_decode.runner import Runner


class Eagle3Proposer(ModelProposer):
    """The head's KV is one more layer in the target's blocks, so it is cached and moved with them.

    The target's hidden states are lost after each step, so the head's KV is written in every step,
    even one without draft tokens.
    """

    model: Eagle3Head

    def __init__(self, runner: Runner) -> None:
        embedding, layers = _parts_of(runner.model)
        assert runner.config.speculative_config
        head = runner.config.speculative_config.draft_model_config
        assert head
        tensors = [] if head.load_format == "dummy" else stored_names(head.source)
        super().__init__(runner, tensors=tensors)
        self.model.target_embedding, self.kv_modules = embedding.look_up, [self.model]
        for part, index in enumerate(self.model.target_layers):
            tap = functools.partial(self._tap, part)
            if index < len(layers):
                layers[index].register_forward_pre_hook(tap)
            else:
                layers[-1].register_forward_hook(tap)

    def _tap(self, part: int, _: Any, *passed: tuple[Any, ...]) -> None:
        """Forward hook that saves a target layer's input or output. Graphs capture it too."""
        x, residual = passed[-1][:2]
        self.runner.kernels.write_sum(self._tapped[: x.shape[0], part], x, residual)

    def observe(self, layout: StepLayout, last_rows: NDArray[np.integer]) -> None:
        inputs, counts = self.runner.inputs, np.diff(layout.query_start)
        self._prepare(layout.slots.tolist(), (layout.seq_lens - counts).tolist(), counts.tolist())
        batch = inputs.batch(layout.num_tokens, len(layout.slots), layout.max_query_len)
        states = self.model.project(self._tapped[: layout.num_tokens].flatten(1))
        self.model.write_kv(batch, states)
        slots, rows = self.runner.transfer.upload_all(layout.slots.astype(np.int64), last_rows)
        self._latest.index_copy_(0, slots, states[rows])

    def backlog(self, draft: Draft) -> float:
        return math.inf if draft.end + draft.room > self.model_config.max_model_len else 0

    def extend(self, drafts: list[Draft]) -> None:
        """Writes KV from predicted hidden states, which `observe` replaces with the target's."""
        count, slots = len(drafts), [draft.slot for draft in drafts]
        layout = self._prepare(slots, [draft.end - 2 for draft in drafts], [1] * count)
        rows = self.runner.transfer.upload(np.array(slots, np.int64))
        torch.index_select(self._latest, 0, rows, out=self._states[:count])
        hidden = self._forward(layout)[:count]
        self._latest.index_copy_(0, rows, self._states[:count])
        self.sample_next(drafts, self.model.compute_logits(hidden))

    def _prepare(self, slots: list[int], starts: list[int], counts: list[int]) -> StepLayout:
        step = SchedulerOutput(slots=slots, num_computed_tokens=starts, num_new_tokens=counts)
        return self.runner.inputs.prepare(step, shift=1)

    def _run_model(self, batch: ForwardBatch) -> Tensor:
        return self.model(batch, self._states[: len(batch.token_ids)])

    def plan_kv_cache(self, spec: KVCacheSpec) -> KVCacheSpec:
        return replace(spec, lookahead=1)

    def initialize(self) -> None:
        runner, head, info = self.runner, self.model, self.runner.info
        head.set_max_length(info.max_model_len)
        kernels, tokens = runner.kernels, info.max_num_batched_tokens
        zeros = functools.partial(torch.zeros, dtype=kernels.dtype, device=kernels.device)
        self._tapped = zeros(tokens, len(head.target_layers), runner.model.shape.hidden_size)
        self._latest = zeros(info.max_num_seqs, head.shape.hidden_size)  # slot -> last hidden state
        self._states = zeros(tokens, head.shape.hidden_size)  # the EAGLE head's input hidden states


def _parts_of(target: CausalLM) -> tuple[Any, Any]:
    """The target's embedding and decoder layers. Each layer takes and returns (x, residual)."""
    for module in target.modules():
        if isinstance(module, LlamaModel):
            return module.embed_tokens, module.layers
        if isinstance(module, GPT2LMHeadModel):
            return module.transformer.wte, module.transformer.h
    raise ConfigError(
        f"The method eagle3 cannot read the hidden states of {type(target).__name__}, as it is not "
        "one of minivllm's own decoders. In --speculative-config, choose draft_model or ngram."
    )
