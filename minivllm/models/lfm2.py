"""LFM2 and LFM2.5, dense and MoE: hybrids of gated short convolutions and attention.

Linear layers keep the checkpoint's names, by which LoRA adapters find them.
"""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import ForwardBatch, RoutingSpec
from minivllm.layers.mlp import GatedMLP
from minivllm.layers.moe import MoEShape, SparseMLP
from minivllm.layers.rotary import Rotary
from minivllm.layers.short_conv import ShortConv
from minivllm.models.llama import LlamaAttention, LlamaForCausalLM, make_norm
from minivllm.models.shape import (
    DecoderShape,
    conv_width,
    layer_types,
    number,
    require,
    require_attention,
    size,
)
from minivllm.protocol.errors import ConfigError

_NAMES = {
    r"^(model\.)?embedding_norm\b": "model.norm",  # an embedder is saved without the prefix
    r"\b([qk])_layernorm\b": r"\1_norm",
    r"\bexpert_bias$": "gate.e_score_correction_bias",
    r"(\bexperts\.\d+)\.w1\b": r"\1.gate_proj",
    r"(\bexperts\.\d+)\.w3\b": r"\1.up_proj",
    r"(\bexperts\.\d+)\.w2\b": r"\1.down_proj",
}


class Lfm2ForCausalLM(LlamaForCausalLM):
    def __init__(self, fields: dict[str, Any], kernels: Kernels) -> None:
        # The first checkpoints list their attention layers in place of layer_types.
        attending = fields.get("full_attn_idxs", [*range(size(fields, "num_hidden_layers"))])
        if not isinstance(attending, list):
            raise ConfigError(f"The model's full_attn_idxs cannot be {attending!r}. Give a list.")
        kinds = ("conv", "full_attention")
        self.layer_types = layer_types(fields, kinds, lambda i: kinds[i in attending])
        require_attention(self.layer_types)
        super().__init__(fields, kernels)

    @staticmethod
    def read_shape(fields: dict[str, Any]) -> DecoderShape:
        inner = size(fields, "block_ff_dim" if "block_ff_dim" in fields else "intermediate_size")
        if fields.get("block_auto_adjust_ff_dim", True):
            inner = int(number(fields, "block_ffn_dim_multiplier", 1) * (2 * inner // 3))
            inner += -inner % size(fields, "block_multiple_of", 256)
        return _read_shape(fields | {"intermediate_size": inner})

    def make_layer(self, fields: dict[str, Any], index: int, rotary: Rotary) -> nn.Module:
        shape, kernels = self.shape, self.kernels
        mlp = self.make_mlp(fields, kernels, index)
        if self.layer_types[index] == "full_attention":
            return Lfm2Layer(
                shape, kernels, "self_attn", Lfm2Attention(shape, kernels, rotary), mlp
            )
        width, bias = conv_width(fields, "conv_L_cache", 3), bool(fields.get("conv_bias"))
        conv = ShortConv(kernels, shape.hidden_size, width, bias=bias)
        return Lfm2Layer(shape, kernels, "conv", conv, mlp)

    def make_mlp(self, fields: dict[str, Any], kernels: Kernels, index: int) -> nn.Module:
        sizes = self.shape.hidden_size, self.shape.intermediate_size
        return GatedMLP(kernels, *sizes, bias=False, names=("w1", "w3", "w2"))

    def own_name(self, stored: str) -> str | None:
        for pattern, own in _NAMES.items():
            stored = re.sub(pattern, own, stored)
        return stored


class Lfm2MoeForCausalLM(Lfm2ForCausalLM):
    @staticmethod
    def read_shape(fields: dict[str, Any]) -> DecoderShape:
        return _read_shape(fields)

    def make_mlp(self, fields: dict[str, Any], kernels: Kernels, index: int) -> nn.Module:
        if index < number(fields, "num_dense_layers", 2):
            return super().make_mlp(fields, kernels, index)
        routing = RoutingSpec(
            size(fields, "num_experts_per_tok", 4),
            normalize=bool(fields.get("norm_topk_prob", True)),
            is_sigmoid=True,
            scale=number(fields, "routed_scaling_factor", 1),
        )
        sizes = size(fields, "moe_intermediate_size", 1792), size(fields, "num_experts")
        vectors = ("e_score_correction_bias",) if fields.get("use_expert_bias", True) else ()
        return SparseMLP(kernels, MoEShape(self.shape.hidden_size, *sizes, routing, vectors))


class Lfm2Layer(nn.Module):
    """LlamaLayer under other names, with either kind of mixer."""

    def __init__(
        self, shape: DecoderShape, kernels: Kernels, name: str, mixer: nn.Module, mlp: nn.Module
    ) -> None:
        super().__init__()
        self.operator_norm = make_norm(shape, kernels)
        self.mixer_name = name
        self.add_module(name, mixer)
        self.ffn_norm = make_norm(shape, kernels)
        self.feed_forward = mlp

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.operator_norm.add(x, residual)
        x, residual = self.ffn_norm.add(getattr(self, self.mixer_name)(x, batch), residual)
        return self.feed_forward(x), residual


class Lfm2Attention(LlamaAttention):
    def __init__(self, shape: DecoderShape, kernels: Kernels, rotary: Rotary) -> None:
        super().__init__(shape, kernels, rotary, None)
        self.out_proj = self.o_proj
        del self.o_proj

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        q, k, v = self.qkv_proj(x).unflatten(1, (-1, self.head_dim)).split(self.heads, dim=1)
        return self.out_proj(self.attn(self.q_norm(q), self.k_norm(k), v, batch))


def _read_shape(fields: dict[str, Any]) -> DecoderShape:
    require(fields, "block_use_swiglu", True)
    require(fields, "hidden_act", "silu", "swish")
    is_tied = fields.get("tie_embedding", fields.get("tie_word_embeddings", True))
    return DecoderShape.read(
        fields,
        qk_norm=True,
        attention_bias=False,
        rms_norm_eps=number(fields, "norm_eps", 1e-5),
        rope_parameters={"rope_theta": 1e6} | fields["rope_parameters"],
        tie_word_embeddings=bool(is_tied),
    )
