"""Qwen3-MoE: Qwen3's attention, with a mixture of experts in all layers or in some."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import RoutingSpec
from minivllm.layers.moe import MoEShape, SparseMLP
from minivllm.models.llama import LlamaForCausalLM
from minivllm.models.shape import DecoderShape, require, size
from minivllm.protocol.errors import ConfigError

_DEFAULTS = {"num_key_value_heads": 4, "intermediate_size": 6144, "sliding_window": 4096}


class Qwen3MoeForCausalLM(LlamaForCausalLM):
    @staticmethod
    def read_shape(fields: dict[str, Any]) -> DecoderShape:
        require(fields, "hidden_act", "silu", "swish")
        fields = _DEFAULTS | fields
        shape = DecoderShape.read(fields, qk_norm=True, mlp_bias=False)
        # Unlike in Qwen3, the window applies to every layer.
        if fields.get("use_sliding_window") and fields["sliding_window"]:
            return replace(shape, windows=(size(fields, "sliding_window"),) * len(shape.windows))
        return shape

    def make_mlp(self, fields: dict[str, Any], kernels: Kernels, index: int) -> nn.Module:
        if not is_sparse_layer(fields, index):
            return super().make_mlp(fields, kernels, index)
        shape = MoEShape(
            self.shape.hidden_size,
            size(fields, "moe_intermediate_size", 768),
            size(fields, _experts_field(fields), 128),
            RoutingSpec(size(fields, "num_experts_per_tok", 8), bool(fields.get("norm_topk_prob"))),
        )
        return SparseMLP(kernels, shape)


def is_sparse_layer(fields: dict[str, Any], index: int) -> bool:
    dense = fields.get("mlp_only_layers") or []
    if not isinstance(dense, list) or not all(isinstance(layer, int) for layer in dense):
        raise ConfigError(
            f"The model's mlp_only_layers must be a list of layers' numbers, got {dense!r}. "
            "Fix config.json."
        )
    is_between = (index + 1) % size(fields, "decoder_sparse_step", 1)
    return not (index in dense or is_between or fields.get(_experts_field(fields)) == 0)


def _experts_field(fields: dict[str, Any]) -> str:
    """transformers 5 saves the number of experts under Mixtral's field name."""
    return "num_experts" if "num_experts" in fields else "num_local_experts"
