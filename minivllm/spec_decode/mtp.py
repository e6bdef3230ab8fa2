"""Drafts with the multi-token prediction (MTP) head that is stored in the target's checkpoint."""

from __future__ import annotations

from typing import cast

from minivllm.models.llama import LlamaForCausalLM
from minivllm.models.mtp import MTPHead
from minivllm.spec_decode.draft_model import num_weights
from minivllm.spec_decode.head import HeadProposer
from minivllm.spec_decode.runner import Runner


class MTPProposer(HeadProposer):
    model: MTPHead

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        target = cast(LlamaForCausalLM, runner.model)
        self.model.target_embedding = target.model.embed_tokens.look_up
        self.model.target_logits = target.lm_head.base_logits
        self.relative_cost += num_weights(target.lm_head) / num_weights(target)
        target.model.register_forward_hook(lambda _, __, hidden: self.tap(0, hidden))
