"""Qwen3: Llama with a norm on each query and key head, and optional sliding-window layers."""

from __future__ import annotations

from typing import Any

from minivllm.models.llama import LlamaForCausalLM
from minivllm.models.shape import DecoderShape, size
from minivllm.protocol.errors import ConfigError


class Qwen3ForCausalLM(LlamaForCausalLM):
    @staticmethod
    def read_shape(fields: dict[str, Any]) -> DecoderShape:
        fields = {"head_dim": 128, "num_key_value_heads": 32, "sliding_window": 4096} | fields
        return DecoderShape.read(fields, qk_norm=True, mlp_bias=False, windows=_windows(fields))


def _windows(fields: dict[str, Any]) -> tuple[int | None, ...]:
    num_layers = size(fields, "num_hidden_layers")
    by_type: dict[str, int | None] = {"full_attention": None}
    first_sliding = num_layers
    if fields.get("use_sliding_window") and fields["sliding_window"]:
        by_type["sliding_attention"] = size(fields, "sliding_window")
        first_sliding = fields.get("max_window_layers", 28)
    types = fields.get("layer_types") or [
        "sliding_attention" if i >= first_sliding else "full_attention" for i in range(num_layers)
    ]
    if len(types) < num_layers or not set(types) <= set(by_type):
        raise ConfigError(
            f"The model's layer_types must give {' or '.join(by_type)} for each of its "
            f"{num_layers} layers, got {types}. Mend config.json."
        )
    return tuple(by_type[kind] for kind in types[:num_layers])
