"""Phi-3, 3.5 and 4 in GGUF, where their matrices stay fused."""

from __future__ import annotations

from minivllm.config.checkpoint.gguf.architecture import Architecture, in_blocks
from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.gguf.tensors import Tensors
from minivllm.config.checkpoint.hf_fields import Fields
from minivllm.models.gguf.decoder import NAMES, decoder_config

_NAMES = NAMES | in_blocks({"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"})


def _config(metadata: Metadata) -> Fields:
    config = decoder_config(metadata, "phi3", "Phi3ForCausalLM")
    # Every file has an original length, even if nothing is scaled, and none names its scaling.
    metadata.require("rope.scaling.type", "none", "longrope")
    rope = config["rope_parameters"] | {"rope_type": "default"}
    original = rope.pop("original_max_position_embeddings", metadata["context_length"])
    if "rope_factors_long.weight" in metadata.tensors:
        rope |= metadata.fields({"attention_factor": "rope.scaling.attn_factor"})
        for kind in ("short", "long"):
            rope[f"{kind}_factor"] = metadata.vector(f"rope_factors_{kind}.weight")
        rope["rope_type"] = "longrope"
    return config | {
        "rope_parameters": rope,
        "original_max_position_embeddings": original,
        "sliding_window": metadata.get("attention.sliding_window") or None,
        "pad_token_id": None,  # transformers' default may lie outside the vocabulary
    }


def _undo(tensors: Tensors, config: Fields) -> None:
    tensors.drop("rope_factors_(short|long)")


ENTRIES = (Architecture("phi3", _config, _NAMES, _undo),)
