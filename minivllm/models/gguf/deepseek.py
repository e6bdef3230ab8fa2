"""DeepSeek-V3, Kimi K2 and GLM-4.7-Flash in GGUF, where all are deepseek2, with their MTP block."""

from __future__ import annotations

import numpy as np

from minivllm.config.checkpoint.gguf.architecture import Architecture, Names, in_blocks
from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.gguf.tensors import Computed, Tensors
from minivllm.config.checkpoint.hf_fields import Fields
from minivllm.models.gguf import decoder
from minivllm.protocol.errors import ConfigError

LAYER: Names = (decoder.ATTENTION | decoder.MLP | decoder.EXPERTS) | {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{kind}_shexp": f"mlp.shared_experts.{kind}_proj" for kind in ("gate", "up", "down")},
    **{f"nextn.{name}": name for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"nextn.shared_head_{name}": f"shared_head.{name}" for name in ("norm", "head")},
}
NAMES = decoder.ENDS | in_blocks(LAYER)


def routed_expert_fields(metadata: Metadata) -> Fields:
    """For DeepSeek-V3's experts, which GLM, Mistral 4 and Nemotron have too."""
    return {
        "n_routed_experts": metadata["expert_count"],
        "num_experts_per_tok": metadata["expert_used_count"],
        "moe_intermediate_size": metadata["expert_feed_forward_length"],
        "n_shared_experts": metadata["expert_shared_count"],
        "first_k_dense_replace": metadata.get("leading_dense_block_count", 0),
        "norm_topk_prob": metadata.get("expert_weights_norm", False),
        "routed_scaling_factor": metadata.get("expert_weights_scale") or 1.0,
        "n_group": metadata.get("expert_group_count") or 1,
        "topk_group": metadata.get("expert_group_used_count") or 1,
    }


def latent_config(metadata: Metadata, model_type: str, architecture: str) -> Fields:
    config = decoder.decoder_config(metadata, model_type, architecture)
    rotary_dim = metadata["rope.dimension_count"]
    # Since April 2025, key_length is the latent vector's, and a head's size has a key of its own.
    key_dim, value_dim = (
        metadata.get(f"attention.{kind}_length_mla") or metadata[f"attention.{kind}_length"]
        for kind in ("key", "value")
    )
    rope = decoder.rope_parameters(metadata, rotary_dim)
    if multiplier := metadata.get("rope.scaling.yarn_log_multiplier"):
        # The converter stores a tenth of one of the two, which published models have equal.
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * multiplier, 6))
    del config["head_dim"]
    return (config | routed_expert_fields(metadata)) | {
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": metadata.get("attention.q_lora_rank") or None,
        "kv_lora_rank": metadata["attention.kv_lora_rank"],
        "qk_rope_head_dim": rotary_dim,
        "qk_nope_head_dim": key_dim - rotary_dim,
        "v_head_dim": value_dim,
        "rope_parameters": rope,
    }


def _config(metadata: Metadata) -> Fields:
    # Only sigmoid scores have this bias. GLM-4.7-Flash's first files do not name their function.
    if not any("exp_probs_b" in name for name in metadata.tensors):
        raise ConfigError(
            f"{metadata.header.file} routes to its experts as DeepSeek-V2 does, and from GGUF "
            "minivllm runs only DeepSeek-V3's routing. Serve the model's safetensors checkpoint."
        )
    metadata.require("expert_gating_func", 2)
    config = latent_config(metadata, "deepseek_v3", "DeepseekV3ForCausalLM")
    # The first files of DeepSeek-V3 and R1 lack the groups that these were trained with.
    is_v3 = (config["hidden_size"], config["n_routed_experts"]) == (7168, 256)
    if is_v3 and metadata.get("expert_group_count") is None:
        config |= {"n_group": 8, "topk_group": 4}
    return config


def undo_latent(tensors: Tensors, config: Fields) -> None:
    """kv_b_proj is stored as keys [heads, latent, dim] and values [heads, dim, latent]."""

    def joined(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.concatenate([keys.swapaxes(1, 2), values], 1).reshape(-1, values.shape[2])

    decoder.unfuse_experts(tensors)
    for prefix, suffix, keys in tensors.find("attn_k_b"):
        values = tensors.pop(f"{prefix}attn_v_b{suffix}")
        if (whole := f"{prefix}attn_kv_b{suffix}") not in tensors:  # some files have both forms
            heads, value_dim, latent_dim = values.shape
            if keys.shape[:-1] != (heads, latent_dim):
                raise ValueError(f"{keys.stored.name} is {list(keys.shape)}")
            shape = heads * (keys.shape[2] + value_dim), latent_dim
            tensors[whole] = Computed(shape, joined, (keys, values))


ENTRIES = (Architecture("deepseek2", _config, NAMES, undo_latent),)
