"""Nemotron-H and Nemotron 3. A layer is a norm and one mixer: Mamba2, attention, an MLP or experts.

Attention has no rotary embedding, since the Mamba layers tell positions apart.
"""

from __future__ import annotations

import math
import re
from typing import Any

from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import ExpertActivation, ForwardBatch
from minivllm.layers.mamba2 import Mamba2, Mamba2Shape
from minivllm.layers.mlp import UngatedMLP
from minivllm.layers.moe import MoEShape, SharedExpert, SparseMLP
from minivllm.layers.rotary import Rotary
from minivllm.models.deepseek_v3 import read_routing
from minivllm.models.llama import LlamaAttention, LlamaForCausalLM, make_norm
from minivllm.models.shape import (
    DecoderShape,
    activation,
    conv_width,
    number,
    require,
    require_attention,
    size,
)
from minivllm.protocol.errors import ConfigError

# The kinds of layers, by their letter in hybrid_override_pattern, and by their names in a list.
_KINDS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_KINDS |= {kind: kind for kind in _KINDS.values()}
_KINDS |= {"mamba": "linear_attention", "attention": "full_attention"}
_NAMES = {"backbone": "model", "embeddings": "embed_tokens", "norm_f": "norm"}
_STORED = re.compile(rf"\b({'|'.join(_NAMES)})\b")
# transformers writes infinity as an object, and older checkpoints have JSON's Infinity.
_NO_LIMITS = [0, math.inf], [0, {"__float__": "Infinity"}]


class NemotronHForCausalLM(LlamaForCausalLM):
    def __init__(self, fields: dict[str, Any], kernels: Kernels) -> None:
        self.layer_types = _layer_types(fields)
        require_attention(self.layer_types)
        super().__init__(fields | {"num_hidden_layers": len(self.layer_types)}, kernels)

    @staticmethod
    def read_shape(fields: dict[str, Any]) -> DecoderShape:
        require(fields, "attention_bias", False)
        require(fields, "sliding_window", None)
        return DecoderShape.read(
            fields,
            activation=activation(fields, "mlp_hidden_act", "relu2"),
            rms_norm_eps=number(fields, "layer_norm_epsilon", 1e-5),
        )

    def make_layer(self, fields: dict[str, Any], index: int, rotary: Rotary) -> nn.Module:
        shape, kernels, kind = self.shape, self.kernels, self.layer_types[index]
        mixer: nn.Module
        if kind == "linear_attention":
            mixer = Mamba2(kernels, shape.hidden_size, _mamba_shape(fields), shape.rms_norm_eps)
        elif kind == "full_attention":
            no_rotary = Rotary(kernels.device, shape.head_dim, None)
            mixer = LlamaAttention(shape, kernels, no_rotary, None)
        elif kind == "moe":
            mixer = SparseMLP(kernels, _moe_shape(fields, shape))
        else:
            sizes = shape.hidden_size, shape.intermediate_size
            mixer = UngatedMLP(kernels, *sizes, bias=shape.mlp_bias, activation=shape.activation)
        return NemotronHLayer(shape, kernels, mixer)

    def own_name(self, stored: str) -> str | None:
        if stored.startswith("mtp."):
            return None
        if stored.startswith(("embeddings.", "norm_f.")):  # an embedder is saved without the prefix
            stored = f"model.{stored}"
        return _STORED.sub(lambda found: _NAMES[found[0]], stored)


class NemotronHLayer(nn.Module):
    def __init__(self, shape: DecoderShape, kernels: Kernels, mixer: nn.Module) -> None:
        super().__init__()
        self.norm = make_norm(shape, kernels)
        self.mixer = mixer
        self.mixes_tokens = isinstance(mixer, Mamba2 | LlamaAttention)

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.norm.add(x, residual)
        return self.mixer(x, batch) if self.mixes_tokens else self.mixer(x), residual


def _layer_types(fields: dict[str, Any]) -> list[str]:
    """transformers saves no num_hidden_layers. If there is one, it may shorten the list."""
    names = ("layer_types", "layers_block_type")
    name = next((name for name in names if name in fields), "hybrid_override_pattern")
    given = fields.get(name)
    if not isinstance(given, str | list) or any(str(kind) not in _KINDS for kind in given):
        raise ConfigError(
            f"The model's {name} must give one of {', '.join(_KINDS)} for each layer, "
            f"got {given!r}. Fix config.json."
        )
    return [_KINDS[kind] for kind in given][: size(fields, "num_hidden_layers", len(given) or 1)]


def _mamba_shape(fields: dict[str, Any]) -> Mamba2Shape:
    def either(older: str, name: str) -> str:
        return older if older in fields else name

    require(fields, "mamba_hidden_act", "silu", "swish")
    require(fields, either("mamba_dt_limit", "time_step_limit"), *_NO_LIMITS)
    shape = Mamba2Shape(
        size(fields, either("mamba_n_groups", "n_groups"), 8),
        size(fields, "mamba_num_heads", 128),
        size(fields, "ssm_state_size", 128),
        size(fields, "mamba_head_dim", 64),
        conv_width(fields, either("mamba_d_conv", "conv_kernel"), 4),
        conv_bias=bool(fields.get(either("mamba_conv_bias", "use_conv_bias"), True)),
        bias=bool(fields.get("use_bias")),
    )
    if shape.num_heads % shape.num_groups:
        raise ConfigError(
            f"The model's mamba_num_heads ({shape.num_heads}) must be a multiple of its n_groups "
            f"({shape.num_groups}). Fix config.json."
        )
    return shape


def _moe_shape(fields: dict[str, Any], shape: DecoderShape) -> MoEShape:
    require(fields, "mlp_bias", False)
    require(fields, "n_shared_experts", 1)
    routing = read_routing(fields, size(fields, "num_experts_per_tok", 2), is_sigmoid=True)
    return MoEShape(
        shape.hidden_size,
        size(fields, "moe_intermediate_size"),
        size(fields, "n_routed_experts"),
        routing,
        router_vectors=("e_score_correction_bias",),
        activation=ExpertActivation(shape.activation, is_gated=False),
        shared=SharedExpert(size(fields, "moe_shared_expert_intermediate_size")),
        latent_size=size(fields, "moe_latent_size") if "moe_latent_size" in fields else None,
    )
