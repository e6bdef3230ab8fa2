"""GLM-4.5 to 4.7: partial rotary, and DeepSeek-V3's experts after the first few layers."""

from __future__ import annotations

from typing import Any

from torch import nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import RoutingSpec
from minivllm.layers.moe import MoEShape, SharedExpert, SparseMLP
from minivllm.models.llama import LlamaForCausalLM
from minivllm.models.shape import DecoderShape, number, require, size


class Glm4MoeForCausalLM(LlamaForCausalLM):
    @staticmethod
    def read_shape(fields: dict[str, Any]) -> DecoderShape:
        require(fields, "hidden_act", "silu", "swish")
        require(fields, "scoring_func", "sigmoid")
        return DecoderShape.read(
            fields,
            partial_rotary=True,
            rope_parameters={"partial_rotary_factor": 0.5} | fields["rope_parameters"],
            qk_norm=bool(fields.get("use_qk_norm")),
            output_bias=False,
            mlp_bias=False,
        )

    def make_mlp(self, fields: dict[str, Any], kernels: Kernels, index: int) -> nn.Module:
        if index < number(fields, "first_k_dense_replace", 1):
            return super().make_mlp(fields, kernels, index)
        routing = RoutingSpec(
            size(fields, "num_experts_per_tok", 8),
            normalize=bool(fields.get("norm_topk_prob", True)),
            is_sigmoid=True,
            scale=number(fields, "routed_scaling_factor", 1),
            num_groups=size(fields, "n_group", 1),
            top_groups=size(fields, "topk_group", 1),
        )
        inner_size = size(fields, "moe_intermediate_size", 1408)
        shape = MoEShape(
            self.shape.hidden_size,
            inner_size,
            size(fields, "n_routed_experts"),
            routing,
            router_vectors=("e_score_correction_bias",),
            shared=SharedExpert(inner_size * size(fields, "n_shared_experts", 1)),
        )
        return SparseMLP(kernels, shape)

    def own_name(self, stored: str) -> str | None:
        is_mtp_layer = stored.startswith(f"model.layers.{len(self.shape.windows)}.")
        return None if is_mtp_layer else stored
