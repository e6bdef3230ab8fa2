"""Mistral: Llama with a sliding window, if the config gives one.

Ministral 3 also scales queries by their position. Mistral 3 is either one, with a vision tower.
"""

from __future__ import annotations

import re
from typing import Any

from minivllm.kernels.reference import Kernels
from minivllm.layers.attention import QueryScaledAttention
from minivllm.layers.rotary import QueryRotary
from minivllm.models.llama import LlamaAttention, LlamaForCausalLM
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
    """The text half. The vision tower is skipped."""

    def __init__(self, fields: dict[str, Any], kernels: Kernels) -> None:
        kind = (fields.get("text_config") or {}).get("model_type")
        if kind not in ("mistral", "ministral3"):
            raise ConfigError(
                f"This Mistral 3 checkpoint's text model is {kind!r}, and minivllm's class runs "
                "only 'mistral' and 'ministral3'. --model-impl transformers may run it."
            )
        super().__init__(fields, kernels)
        if kind == "ministral3":
            _scale_queries(self)

    def own_name(self, stored: str) -> str | None:
        if re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", stored):
            return None
        return stored.removeprefix("language_model.").replace("model.language_model.", "model.")


def _scale_queries(model: MistralForCausalLM) -> None:
    rope, name = model.shape.rope_parameters, "llama_4_scaling_beta"
    if name not in rope:
        raise ConfigError(
            f"The model's rope_parameters lack {name}, by which Ministral 3 scales its queries. "
            "Give it in config.json, and in any override of the rotary scaling. 0 turns it off."
        )
    if beta := number(rope, name, 0):
        blocks = [module for module in model.modules() if isinstance(module, LlamaAttention)]
        period = size(rope, "original_max_position_embeddings")
        rotary = QueryRotary(blocks[0].attn.rotary, beta, period)
        for block in blocks:
            block.attn = QueryScaledAttention(block.attn, rotary)
