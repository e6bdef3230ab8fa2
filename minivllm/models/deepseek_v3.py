"""DeepSeek-V3 and R1, and Kimi K2: latent attention, and experts after the first few layers.

GLM, Mistral 4 and Nemotron use its parts too.
"""

from __future__ import annotations

import math
from typing import Any

from torch import nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import RoutingSpec
from minivllm.layers.latent_attention import LatentShape, MultiHeadLatentAttention
from minivllm.layers.moe import MoEShape, SharedExpert, SparseMLP
from minivllm.layers.rotary import Rotary
from minivllm.models.llama import LlamaForCausalLM, LlamaLayer
from minivllm.models.mtp import AppendedMTPHead, without_mtp_layer
from minivllm.models.shape import DecoderShape, number, require, size
from minivllm.protocol.errors import ConfigError


class DeepseekMoE(LlamaForCausalLM):
    """DeepSeek-V3's MLPs and stored MTP layer, with any attention."""

    def make_mlp(self, fields: dict[str, Any], kernels: Kernels, index: int) -> nn.Module:
        if self.is_dense(fields, index):
            return super().make_mlp(fields, kernels, index)
        return make_experts(fields, kernels)

    def is_dense(self, fields: dict[str, Any], index: int) -> bool:
        return is_dense_layer(fields, index)

    def own_name(self, stored: str) -> str | None:
        return without_mtp_layer(stored, self.shape)


class DeepseekV3ForCausalLM(DeepseekMoE):
    @staticmethod
    def read_shape(fields: dict[str, Any]) -> DecoderShape:
        """`head_dim` is the rotary part of a head, which is all that the rotary table covers."""
        require(fields, "hidden_act", "silu", "swish")
        dim, rope = size(fields, "qk_rope_head_dim"), fields["rope_parameters"]
        require(rope, "partial_rotary_factor", 1, dim / (dim + size(fields, "qk_nope_head_dim")))
        rope = rope | {"partial_rotary_factor": 1}
        return DecoderShape.read(
            fields, partial_rotary=True, head_dim=dim, rope_parameters=rope, mlp_bias=False
        )

    def make_layer(self, fields: dict[str, Any], index: int, rotary: Rotary) -> nn.Module:
        shape, kernels = self.shape, self.kernels
        attention = make_attention(fields, shape, kernels, rotary)
        return LlamaLayer(shape, kernels, attention, self.make_mlp(fields, kernels, index))


class DeepseekV3MTP(AppendedMTPHead):
    read_shape = staticmethod(DeepseekV3ForCausalLM.read_shape)

    def make_layer(self, fields: dict[str, Any], rotary: Rotary) -> nn.Module:
        shape, kernels = self.shape, self.kernels
        attention = make_attention(fields, shape, kernels, rotary)
        return LlamaLayer(shape, kernels, attention, make_experts(fields, kernels))


def make_attention(
    fields: dict[str, Any],
    shape: DecoderShape,
    kernels: Kernels,
    rotary: Rotary,
    *,
    has_mscale: bool = True,
) -> nn.Module:
    """`has_mscale` puts YaRN's correction in the softmax scale, so it covers the whole head."""
    nope_dim, rope = size(fields, "qk_nope_head_dim"), shape.rope_parameters
    scale = (nope_dim + shape.head_dim) ** -0.5
    if has_mscale and rope["rope_type"] != "default":
        growth = 0.1 * math.log(max(number(rope, "factor", 1), 1))
        scale *= (1 + number(rope, "mscale_all_dim", 0) * growth) ** 2
    if (latent_dim := size(fields, "kv_lora_rank")) % 2:
        raise ConfigError(f"Attention kernels need an even kv_lora_rank, got {latent_dim}.")
    latent = LatentShape(
        shape.hidden_size,
        shape.num_heads,
        query_rank=None if fields.get("q_lora_rank") is None else size(fields, "q_lora_rank"),
        latent_dim=latent_dim,
        nope_dim=nope_dim,
        rotary_dim=shape.head_dim,
        value_dim=size(fields, "v_head_dim"),
        scale=scale,
        is_interleaved=bool(fields.get("rope_interleave", True)),
        bias=shape.attention_bias,
    )
    return MultiHeadLatentAttention(kernels, latent, rotary)


def is_dense_layer(fields: dict[str, Any], index: int) -> bool:
    require(fields, "moe_layer_freq", 1)
    return index < number(fields, "first_k_dense_replace", 0)


def read_routing(fields: dict[str, Any], top_k: int, *, is_sigmoid: bool) -> RoutingSpec:
    return RoutingSpec(
        top_k,
        normalize=bool(fields.get("norm_topk_prob", True)),
        is_sigmoid=is_sigmoid,
        scale=number(fields, "routed_scaling_factor", 1),
        num_groups=size(fields, "n_group", 1),
        top_groups=size(fields, "topk_group", 1),
    )


def make_experts(fields: dict[str, Any], kernels: Kernels, scoring: str = "sigmoid") -> nn.Module:
    """Sigmoid scores come with a learned bias, which only ranks the experts."""
    is_sigmoid = scoring == "sigmoid"
    require(fields, "scoring_func", scoring)
    if is_sigmoid:
        require(fields, "topk_method", "noaux_tc")
    routing = read_routing(fields, size(fields, "num_experts_per_tok"), is_sigmoid=is_sigmoid)
    inner_size = size(fields, "moe_intermediate_size")
    shape = MoEShape(
        size(fields, "hidden_size"),
        inner_size,
        size(fields, "n_routed_experts"),
        routing,
        router_vectors=("e_score_correction_bias",) if is_sigmoid else (),
        shared=SharedExpert(inner_size * size(fields, "n_shared_experts", 1)),
    )
    return SparseMLP(kernels, shape)
