"""Qwen3.5 and later, dense and MoE, and Qwen3-Next: hybrids of Gated DeltaNet and attention.

Most layers are recurrent. The others are Qwen3's attention, with a sigmoid gate on its output.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import ForwardBatch, RoutingSpec
from minivllm.layers.delta_net import DeltaNetShape, GatedDeltaNet
from minivllm.layers.mlp import GatedMLP
from minivllm.layers.moe import MoEShape, SharedExpert, SparseMLP
from minivllm.layers.rotary import Rotary
from minivllm.models.llama import LlamaAttention, LlamaForCausalLM, LlamaLayer, make_norm
from minivllm.models.mtp import MTPHead
from minivllm.models.qwen3_moe import is_sparse_layer
from minivllm.models.qwen_vl import QwenVL
from minivllm.models.shape import (
    DecoderShape,
    conv_width,
    layer_types,
    require,
    require_attention,
    size,
)
from minivllm.protocol.errors import ConfigError


class Qwen3_5ForCausalLM(LlamaForCausalLM):
    """Also the text half of a checkpoint that was saved with its vision tower."""

    is_interleaved = False

    def __init__(self, fields: dict[str, Any], kernels: Kernels) -> None:
        period = size(fields, "full_attention_interval", 4)
        kinds = ("linear_attention", "full_attention")
        self.layer_types = layer_types(fields, kinds, lambda i: kinds[(i + 1) % period == 0])
        require_attention(self.layer_types)
        super().__init__(fields, kernels)

    @staticmethod
    def read_shape(fields: dict[str, Any]) -> DecoderShape:
        require(fields, "hidden_act", "silu", "swish")
        require(fields, "attn_output_gate", True)
        require(fields, "output_gate_type", "silu", "swish")
        # M-RoPE gives a text token the same position on every axis, which is plain RoPE.
        rope = {"partial_rotary_factor": 0.25} | fields["rope_parameters"]
        own = {"qk_norm": True, "norm_offset": 1, "mlp_bias": False, "rope_parameters": rope}
        return DecoderShape.read(fields, partial_rotary=True, **own)

    def make_layer(self, fields: dict[str, Any], index: int, rotary: Rotary) -> nn.Module:
        shape, kernels = self.shape, self.kernels
        mlp = make_mlp(fields, shape, kernels, index)
        if self.layer_types[index] == "full_attention":
            return LlamaLayer(shape, kernels, GatedAttention(shape, kernels, rotary), mlp)
        own = replace(delta_net_shape(fields), is_interleaved=self.is_interleaved)
        mixer = GatedDeltaNet(kernels, shape.hidden_size, own, shape.rms_norm_eps)
        return DeltaNetLayer(shape, kernels, mixer, mlp)

    def own_name(self, stored: str) -> str | None:
        if re.match(r"(model\.)?visual\.|mtp\.", stored):  # Qwen3_5MTP loads the MTP head
            return None
        return re.sub(r"^(model\.)?language_model\.", "model.", stored)


class Qwen3_5ForConditionalGeneration(QwenVL, Qwen3_5ForCausalLM):
    """Dense or MoE, with the vision tower."""

    tower_classes = ("qwen3_5", "Qwen3_5VisionConfig", "Qwen3_5VisionModel")
    default_rope: ClassVar = {"mrope_section": [11, 11, 10]}


class Qwen3NextForCausalLM(Qwen3_5ForCausalLM):
    is_interleaved = True


class Qwen3_5MTP(MTPHead):
    read_shape = staticmethod(Qwen3_5ForCausalLM.read_shape)

    def make_layer(self, fields: dict[str, Any], rotary: Rotary) -> nn.Module:
        shape, kernels = self.shape, self.kernels
        mlp = make_mlp(fields, shape, kernels, len(shape.windows))
        return LlamaLayer(shape, kernels, GatedAttention(shape, kernels, rotary), mlp)


class DeltaNetLayer(nn.Module):
    """LlamaLayer, with Gated DeltaNet in place of attention."""

    def __init__(
        self, shape: DecoderShape, kernels: Kernels, mixer: nn.Module, mlp: nn.Module
    ) -> None:
        super().__init__()
        self.input_layernorm = make_norm(shape, kernels)
        self.linear_attn = mixer
        self.post_attention_layernorm = make_norm(shape, kernels)
        self.mlp = mlp

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm.add(x, residual)
        x, residual = self.post_attention_layernorm.add(self.linear_attn(x, batch), residual)
        return self.mlp(x), residual


class GatedAttention(LlamaAttention):
    def __init__(self, shape: DecoderShape, kernels: Kernels, rotary: Rotary) -> None:
        super().__init__(shape, kernels, rotary, None, has_gate=True)
        self.kernels = kernels

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        heads = self.qkv_proj(x).unflatten(1, (-1, self.head_dim))
        gate, q, k, v = heads.split([self.heads[0], *self.heads], dim=1)
        out = self.attn(self.q_norm(q), self.k_norm(k), v, batch)
        return self.o_proj(self.kernels.gate(out, gate.flatten(1), "sigmoid"))


def delta_net_shape(fields: dict[str, Any]) -> DeltaNetShape:
    shape = DeltaNetShape(
        size(fields, "linear_num_key_heads", 16),
        size(fields, "linear_num_value_heads", 32),
        size(fields, "linear_key_head_dim", 128),
        size(fields, "linear_value_head_dim", 128),
        conv_width(fields, "linear_conv_kernel_dim", 4),
    )
    if shape.num_value_heads % shape.num_key_heads:
        raise ConfigError(
            f"The model's linear_num_value_heads ({shape.num_value_heads}) must be a multiple of "
            f"its linear_num_key_heads ({shape.num_key_heads}). Fix config.json."
        )
    return shape


def make_mlp(
    fields: dict[str, Any], shape: DecoderShape, kernels: Kernels, index: int
) -> nn.Module:
    if "num_experts" not in fields or not is_sparse_layer(fields, index):
        return GatedMLP(kernels, shape.hidden_size, shape.intermediate_size, bias=False)
    if str(fields.get("model_type")).startswith("qwen3_5"):  # transformers always normalizes these
        require(fields, "norm_topk_prob", True)
    shared_size = size(fields, "shared_expert_intermediate_size", 512)
    moe = MoEShape(
        shape.hidden_size,
        size(fields, "moe_intermediate_size", 512),
        size(fields, "num_experts"),
        RoutingSpec(size(fields, "num_experts_per_tok"), bool(fields.get("norm_topk_prob", True))),
        shared=SharedExpert(shared_size, "shared_expert", has_gate=True),
    )
    return SparseMLP(kernels, moe)
