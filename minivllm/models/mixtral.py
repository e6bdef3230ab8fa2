"""Mixtral: Mistral, with a mixture of experts in every layer."""

from __future__ import annotations

import re
from typing import Any

from torch import nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import RoutingSpec
from minivllm.layers.moe import MoEShape, SparseMLP
from minivllm.models.mistral import MistralForCausalLM
from minivllm.models.shape import DecoderShape, require, size

_NAMES = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_STORED = re.compile(rf"\b({'|'.join(_NAMES)})\b")


class MixtralForCausalLM(MistralForCausalLM):
    @staticmethod
    def read_shape(fields: dict[str, Any]) -> DecoderShape:
        require(fields, "hidden_act", "silu", "swish")
        defaults = {"rms_norm_eps": 1e-5, "num_key_value_heads": 8, "sliding_window": None}
        rope = {"rope_parameters": {"rope_theta": 1e6} | fields["rope_parameters"]}
        return MistralForCausalLM.read_shape(defaults | fields | rope)

    def make_mlp(self, fields: dict[str, Any], kernels: Kernels, index: int) -> nn.Module:
        count = size(fields, "num_local_experts", fields.get("num_experts", 8))
        sizes = self.shape.hidden_size, self.shape.intermediate_size
        routing = RoutingSpec(size(fields, "num_experts_per_tok", 2))
        return SparseMLP(kernels, MoEShape(*sizes, count, routing))

    def own_name(self, stored: str) -> str | None:
        return super().own_name(_STORED.sub(lambda found: _NAMES[found[0]], stored))
