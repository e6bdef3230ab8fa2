"""Gemma 4's text model in GGUF: dense, with experts, E2B and E4B, and that of Gemma 4 Unified."""

from __future__ import annotations

import math

import numpy as np

from minivllm.config.checkpoint.gguf.architecture import Architecture, Names, in_blocks
from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.gguf.tensors import Computed, Tensors
from minivllm.config.checkpoint.hf_fields import Fields
from minivllm.models.gguf import decoder, gemma

_LAYER: Names = gemma.LAYER | {
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{kind}_exps": f"experts.{{e}}.{kind}_proj" for kind in ("gate", "up", "down")},
}
_NAMES = (decoder.ENDS | in_blocks(_LAYER)) | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}


def _config(metadata: Metadata) -> Fields:
    config = decoder.decoder_config(metadata, "gemma4_text", "Gemma4ForCausalLM")
    types, tensors = decoder.sliding_layers(metadata, period=6), metadata.tensors
    sliding, full = types.index("sliding_attention"), types.index("full_attention")
    kv_heads = decoder.by_layer(metadata, "attention.head_count_kv")
    widths = decoder.by_layer(metadata, "feed_forward_length")
    head_dim = metadata["attention.key_length_swa"]
    metadata.require("rope.dimension_count_swa", head_dim)
    metadata.ignore("attention.value_length_swa")
    rope = _proportional(metadata, config["rope_parameters"])
    config |= {
        "layer_types": types,
        "sliding_window": metadata["attention.sliding_window"],
        "head_dim": head_dim,
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": kv_heads[sliding],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": all(f"blk.{full}.attn_{v}.weight" not in tensors for v in ("v", "qkv")),
        "num_kv_shared_layers": metadata.get("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input", 0),
        "rope_parameters": gemma.rope_by_layer_type(metadata, rope),
        "final_logit_softcapping": metadata.get("final_logit_softcapping") or None,
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in tensors,
    }
    if table := tensors.get("per_layer_token_embd.weight"):
        config["vocab_size_per_layer_input"] = table.shape[0]
    experts = {"num_experts": "expert_count", "top_k_experts": "expert_used_count"}
    return config | metadata.fields(
        experts | {"moe_intermediate_size": "expert_feed_forward_length"}
    )


def _proportional(metadata: Metadata, rope: Fields) -> Fields:
    """The file has a divisor for each frequency: 1, or a huge one if the pair does not rotate."""
    divisors = metadata.vector("rope_freqs.weight")
    rotated = divisors.count(1)
    if rope["rope_type"] != "default" or any(each < 1e20 for each in divisors[rotated:]):
        raise ValueError("its rope_freqs are not those of a proportional RoPE")
    share = math.nextafter(rotated / len(divisors), 1)  # so that int(share * pairs) is not short
    return rope | {"rope_type": "proportional", "partial_rotary_factor": share}


def _undo(tensors: Tensors, config: Fields) -> None:
    tensors.drop("rope_freqs")
    decoder.unfuse_experts(tensors)
    for prefix, suffix, fused in tensors.find("attn_qkv"):  # the heads' sizes vary by layer
        queries, end = tensors[f"{prefix}attn_output.weight"].shape[1], len(fused.rows)
        bounds = 0, queries, (queries + end) // 2, end
        for index, kind in enumerate("qkv"):
            tensors[f"{prefix}attn_{kind}{suffix}"] = fused.pick_rows(range(*bounds[index:][:2]))
    if config["enable_moe_block"]:  # in NVFP4, the router's scales are folded into the experts'
        ones = np.ones(config["num_experts"], np.float32)
        for index in range(config["num_hidden_layers"]):
            tensors.setdefault(f"blk.{index}.ffn_down_exps.scale", Computed(ones.shape, ones.copy))


ENTRIES = (Architecture("gemma4", _config, _NAMES, _undo),)
