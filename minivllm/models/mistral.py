"""Mistral: Llama with a sliding window, if the config gives one.

Ministral 3 also scales queries by their position. So does Mistral 4, which is otherwise DeepSeek-V3
with softmax routing. Mistral3ForConditionalGeneration is any of them, with a vision tower.
"""

from __future__ import annotations

import re
from typing import Any

from torch import nn

from minivllm.kernels.reference import Kernels
from minivllm.layers.attention import QueryScaledAttention
from minivllm.layers.latent_attention import LatentAttention
from minivllm.layers.rotary import QueryRotary, QueryScales, Rotary
from minivllm.models import deepseek_v3
from minivllm.models.llama import LlamaAttention, LlamaForCausalLM, LlamaLayer
from minivllm.models.shape import DecoderShape, layer_windows, number, size
from minivllm.protocol.errors import ConfigError


class MistralForCausalLM(LlamaForCausalLM):
    @staticmethod
    def read_shape(fields: dict[str, Any]) -> DecoderShape:
        windows = layer_windows(fields, lambda index: True)
        return DecoderShape.read(fields, windows=windows, attention_bias=False, mlp_bias=False)


class Ministral3ForCausalLM(MistralForCausalLM):
    def __init__(self, fields: dict[str, Any], kernels: Kernels) -> None:
        super().__init__(fields, kernels)
        _scale_queries(self)


class Mistral3ForConditionalGeneration(MistralForCausalLM):
    """The text half, or Mistral 4 saved by itself. The vision tower is skipped."""

    def __init__(self, fields: dict[str, Any], kernels: Kernels) -> None:
        kind = _text_type(fields)
        if kind not in ("mistral", "ministral3", "mistral4"):
            raise ConfigError(
                f"This Mistral 3 checkpoint's text model is {kind!r}, and minivllm's class runs "
                "only 'mistral', 'ministral3' and 'mistral4'. --model-impl transformers may run it."
            )
        super().__init__(fields, kernels)
        if kind != "mistral":
            _scale_queries(self)

    @staticmethod
    def read_shape(fields: dict[str, Any]) -> DecoderShape:
        if _text_type(fields) == "mistral4":
            return deepseek_v3.DeepseekV3ForCausalLM.read_shape(fields)
        return MistralForCausalLM.read_shape(fields)

    def make_layer(self, fields: dict[str, Any], index: int, rotary: Rotary) -> nn.Module:
        if _text_type(fields) != "mistral4":
            return super().make_layer(fields, index, rotary)
        shape, kernels = self.shape, self.kernels
        # Mistral's own format turns YaRN's correction off, although transformers applies it.
        attention = deepseek_v3.make_attention(fields, shape, kernels, rotary, has_mscale=False)
        if deepseek_v3.is_dense_layer(fields, index):
            mlp = self.make_mlp(fields, kernels, index)
        else:
            mlp = deepseek_v3.make_experts(fields, kernels, "softmax")
        return LlamaLayer(shape, kernels, attention, mlp)

    def own_name(self, stored: str) -> str | None:
        if re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", stored):
            return None
        return stored.removeprefix("language_model.").replace("model.language_model.", "model.")


def _text_type(fields: dict[str, Any]) -> str | None:
    return (fields.get("text_config") or fields).get("model_type")


def _scale_queries(model: MistralForCausalLM) -> None:
    rope, name = model.shape.rope_parameters, "llama_4_scaling_beta"
    if name not in rope:
        raise ConfigError(
            f"The model's rope_parameters lack {name}, by which it scales its queries. "
            "Give it in config.json, and in any override of the rotary scaling. 0 turns it off."
        )
    if beta := number(rope, name, 0):
        period = size(rope, "original_max_position_embeddings")
        scales, modules = QueryScales(model.kernels.device, beta, period), list(model.modules())
        rotary = QueryRotary(next(m for m in modules if isinstance(m, Rotary)), scales)
        for module in modules:
            if isinstance(module, LlamaAttention):
                module.attn = QueryScaledAttention(module.attn, rotary)
            elif isinstance(module, LatentAttention):
                module.query_scales = scales
