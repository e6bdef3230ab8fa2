"""Qwen2, Qwen3 and Qwen3-MoE in GGUF, also as the text halves of their vision models."""

from __future__ import annotations

from minivllm.config.checkpoint.gguf.architecture import Architecture
from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.hf_fields import Fields
from minivllm.models.gguf.decoder import NAMES, decoder_config, expert_fields, unfuse

# Only images need these, and the mmproj's entry reads them. On text, M-RoPE is plain RoPE.
FOR_IMAGES = ("rope.dimension_sections", "n_deepstack_layers")


def _qwen2(metadata: Metadata) -> Fields:
    metadata.ignore(*FOR_IMAGES)
    return decoder_config(metadata, "qwen2", "Qwen2ForCausalLM")


def _qwen3(metadata: Metadata) -> Fields:
    metadata.ignore(*FOR_IMAGES)
    return decoder_config(metadata, "qwen3", "Qwen3ForCausalLM")


def _qwen3_moe(metadata: Metadata) -> Fields:
    metadata.ignore(*FOR_IMAGES)
    metadata.require("expert_shared_feed_forward_length", 0)
    config = decoder_config(metadata, "qwen3_moe", "Qwen3MoeForCausalLM")
    return config | expert_fields(metadata) | {"mlp_only_layers": dense_layers(metadata, config)}


def dense_layers(metadata: Metadata, config: Fields) -> list[int]:
    layers = range(config["num_hidden_layers"])
    return [index for index in layers if f"blk.{index}.ffn_down.weight" in metadata.tensors]


ENTRIES = (
    *(Architecture(name, _qwen2, NAMES, unfuse) for name in ("qwen2", "qwen2vl")),
    *(Architecture(name, _qwen3, NAMES, unfuse) for name in ("qwen3", "qwen3vl")),
    *(Architecture(name, _qwen3_moe, NAMES, unfuse) for name in ("qwen3moe", "qwen3vlmoe")),
)
