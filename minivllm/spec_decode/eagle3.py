"""Drafts with an EAGLE-3 head, which reads the hidden states of a few of the target's layers."""

from __future__ import annotations

import functools
from typing import Any

from minivllm.models.causal_lm import CausalLM
from minivllm.models.eagle3 import Eagle3Head
from minivllm.models.gpt2 import GPT2LMHeadModel
from minivllm.models.llama import LlamaModel
from minivllm.protocol.errors import ConfigError
from minivllm.spec_decode.head import HeadProposer
from minivllm.spec_decode.runner import Runner


class Eagle3Proposer(HeadProposer):
    model: Eagle3Head

    def __init__(self, runner: Runner) -> None:
        embedding, layers = _parts_of(runner.model)
        assert runner.config.speculative_config
        head = runner.config.speculative_config.draft_model_config
        assert head
        tensors = [] if head.load_format == "dummy" else head.checkpoint.tensor_names()
        super().__init__(runner, tensors=tensors)
        self.model.target_embedding = embedding.look_up
        self.num_taps = len(self.model.target_layers)
        for part, index in enumerate(self.model.target_layers):
            tap = functools.partial(self._tap, part)
            if index < len(layers):
                layers[index].register_forward_pre_hook(tap)
            else:
                layers[-1].register_forward_hook(tap)

    def _tap(self, part: int, _: Any, *passed: tuple[Any, ...]) -> None:
        """Forward hook that saves a target layer's input or output."""
        self.tap(part, *passed[-1][:2])


def _parts_of(target: CausalLM) -> tuple[Any, Any]:
    """The target's embedding and decoder layers. Each layer takes and returns (x, residual)."""
    if target.num_streams > 1:
        raise ConfigError(
            f"The method eagle3 reads one residual stream, and {type(target).__name__} has "
            f"{target.num_streams}. In --speculative-config, choose draft_model or ngram."
        )
    for module in target.modules():
        if isinstance(module, LlamaModel):
            return module.embed_tokens, module.layers
        if isinstance(module, GPT2LMHeadModel):
            return module.transformer.wte, module.transformer.h
    raise ConfigError(
        f"The method eagle3 cannot read the hidden states of {type(target).__name__}, as it is not "
        "one of minivllm's own decoders. In --speculative-config, choose draft_model or ngram."
    )
