"""GLM-4.5 to 4.7: partial rotary, and DeepSeek-V3's experts after the first few layers.

GLM-4.7-Flash (glm4_moe_lite) has DeepSeek-V3's latent attention too.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from minivllm.layers.rotary import Rotary
from minivllm.models.deepseek_v3 import (
    DeepseekMoE,
    DeepseekV3ForCausalLM,
    is_dense_layer,
    make_experts,
)
from minivllm.models.llama import LlamaAttention, LlamaLayer
from minivllm.models.mtp import AppendedMTPHead
from minivllm.models.shape import DecoderShape, layer_types, require


class Glm4MoeForCausalLM(DeepseekMoE):
    @staticmethod
    def read_shape(fields: dict[str, Any]) -> DecoderShape:
        require(fields, "hidden_act", "silu", "swish")
        return DecoderShape.read(
            fields,
            partial_rotary=True,
            rope_parameters={"partial_rotary_factor": 0.5} | fields["rope_parameters"],
            qk_norm=bool(fields.get("use_qk_norm")),
            output_bias=False,
            mlp_bias=False,
        )


class Glm4MoeMTP(AppendedMTPHead):
    read_shape = staticmethod(Glm4MoeForCausalLM.read_shape)

    def make_layer(self, fields: dict[str, Any], rotary: Rotary) -> nn.Module:
        shape, kernels = self.shape, self.kernels
        attention = LlamaAttention(shape, kernels, rotary, None)
        return LlamaLayer(shape, kernels, attention, make_experts(fields, kernels))


class Glm4MoeLiteForCausalLM(DeepseekV3ForCausalLM):
    def is_dense(self, fields: dict[str, Any], index: int) -> bool:
        kinds = ("dense", "sparse")
        types = layer_types(
            fields, kinds, lambda i: kinds[not is_dense_layer(fields, i)], "mlp_layer_types"
        )
        return types[index] == "dense"
