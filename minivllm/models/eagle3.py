"""The EAGLE-3 head: one decoder layer that drafts the next tokens of its target model.

spec_decode/head.py says how it is run.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import ForwardBatch
from minivllm.layers.linear import Embedding, Linear
from minivllm.layers.mlp import GatedMLP
from minivllm.layers.rotary import Rotary
from minivllm.layers.weights import Weight
from minivllm.models.causal_lm import CausalLM
from minivllm.models.llama import LlamaAttention, LlamaLayer, make_norm
from minivllm.models.shape import DecoderShape, layer_windows, require, size
from minivllm.protocol.errors import ConfigError


class Eagle3Head(CausalLM):
    """`fields` comes from config/draft_heads.py. Its key `tensors` names the stored tensors."""

    shape: DecoderShape
    target_embedding: Callable[[Tensor], Tensor]  # a head with no embedding uses the target's

    def __init__(self, fields: dict[str, Any], kernels: Kernels) -> None:
        super().__init__()
        require(fields, "speculators_model_type", "eagle3")
        require(fields, "model_type", "llama", "qwen3")
        require(fields, "logit_scale", 1)
        for name in ("use_aux_hidden_state", "use_input_layernorm_in_first_layer"):
            require(fields, name, True)
        windows, is_qwen = layer_windows(fields, lambda _: False), fields["model_type"] == "qwen3"
        self.shape = shape = DecoderShape.read(fields, qk_norm=is_qwen, windows=windows)
        self.kernels, self.tied_weights = kernels, {}
        self.norm_before_residual = bool(fields.get("norm_before_residual"))
        self.norm_output = bool(fields.get("norm_output"))
        self.target_layers: list[int] = fields["target_layers"]
        width, part = shape.hidden_size, fields["target_hidden_size"]
        count = len(self.target_layers)

        self.input_norm = self.fc_norm = self.embed_tokens = self.d2t = None
        if fields.get("norm_before_fc"):
            self.input_norm = make_norm(shape, kernels, count * part)
        if fields.get("fc_norm"):
            self.fc_norm = nn.ModuleList(make_norm(shape, kernels, part) for _ in range(count))
        tensors = fields.get("tensors", ["embed_tokens.weight"])
        if "embed_tokens.weight" in tensors or part != width:
            self.embed_tokens = Embedding(kernels, shape.vocab_size, width)
        self.fc = Linear(kernels, count * part, width, bias=False)
        rotary = Rotary(kernels.device, shape.head_dim, shape.rope_parameters)
        attention = LlamaAttention(shape, kernels, rotary, windows[0], in_features=2 * width)
        inner, kind = shape.intermediate_size, shape.activation
        mlp = GatedMLP(kernels, width, inner, bias=shape.mlp_bias, activation=kind)
        self.midlayer: Any = LlamaLayer(shape, kernels, attention, mlp)
        self.midlayer.hidden_norm = make_norm(shape, kernels)
        self.norm = make_norm(shape, kernels)
        num_drafted = size(fields, "draft_vocab_size", shape.vocab_size)
        self.lm_head = Embedding(kernels, num_drafted, width)
        if "d2t" in tensors or num_drafted != shape.vocab_size:
            self.d2t = torch.arange(num_drafted, device=kernels.device)

    def project(self, hidden: Tensor) -> Tensor:
        """The head's states [T, hidden], from the concatenated hidden states of target layers."""
        if self.input_norm is not None:
            hidden = self.input_norm(hidden)
        if self.fc_norm is not None:
            parts = zip(self.fc_norm, hidden.chunk(len(self.fc_norm), 1), strict=True)
            hidden = self.kernels.join(*(norm(part) for norm, part in parts))
        return self.fc(hidden)

    def write_kv(self, batch: ForwardBatch, states: Tensor) -> None:
        layer = self.midlayer
        layer.self_attn.write_kv(self._with_tokens(layer.hidden_norm(states), batch), batch)

    def forward(self, batch: ForwardBatch, states: Tensor) -> Tensor:  # type: ignore[override]
        """Overwrites the states with those of the next positions."""
        layer = self.midlayer
        x, residual = layer.hidden_norm.add(states, None)
        if self.norm_before_residual:
            residual = layer.hidden_norm.add(x, None)[1]  # the residual is the normed states
        x = layer.self_attn(self._with_tokens(x, batch), batch)
        x, residual = layer.post_attention_layernorm.add(x, residual)
        x = layer.mlp(x)
        self.kernels.write_sum(states, x, residual)
        hidden = self.norm.add(x, residual)[0]
        if self.norm_output:
            self.kernels.write_sum(states, hidden)
        return hidden

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Logits by the target's token ids, so that sampling adds the target's Gumbel noise.

        Tokens outside the draft vocabulary get -inf.
        """
        logits = self.lm_head.logits(hidden)
        if self.d2t is None:
            return logits
        spread = logits.new_full((len(logits), self.shape.vocab_size), -torch.inf)
        return spread.index_copy_(1, self.d2t, logits)

    def _with_tokens(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        look_up = self.embed_tokens or self.target_embedding
        tokens = self.midlayer.input_layernorm(look_up(batch.token_ids))
        return self.kernels.join(tokens, x)

    def own_name(self, stored: str) -> str | None:
        # t2d is the inverse of d2t, and only training reads the verifier's tensors.
        if stored == "t2d" or stored.startswith("verifier_"):
            return None
        return stored.replace("layers.0.", "midlayer.")

    def weights(self) -> dict[str, Weight]:
        if (ids := self.d2t) is None:
            return super().weights()

        def write(start: int, offsets: Tensor) -> None:
            """For each draft token, the checkpoint holds its target id minus its draft id."""
            found = offsets.long().cpu() + torch.arange(start, start + len(offsets))
            if found.min() < 0 or found.max() >= self.shape.vocab_size:
                raise ConfigError("The head's d2t leads outside the vocabulary. Fetch it again.")
            ids[start : start + len(found)].copy_(found)

        return super().weights() | {"d2t": Weight(tuple(ids.shape), write, is_integer=True)}
