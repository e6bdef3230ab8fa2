"""LFM2 and LFM2.5 in GGUF, dense and MoE."""

from __future__ import annotations

from minivllm.config.checkpoint.gguf.architecture import Architecture, Names, in_blocks
from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.gguf.tensors import Tensors
from minivllm.config.checkpoint.hf_fields import Fields
from minivllm.models.gguf import decoder

_MATRICES = {"gate": "w1", "down": "w2", "up": "w3"}
_LAYER: Names = decoder.ATTENTION | {
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    **{f"shortconv.{name}": f"conv.{name}" for name in ("in_proj", "conv", "out_proj")},
    "ffn_norm": "ffn_norm",
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
    **{f"ffn_{kind}": f"feed_forward.{own}" for kind, own in _MATRICES.items()},
    **{f"ffn_{kind}_exps": f"feed_forward.experts.{{e}}.{own}" for kind, own in _MATRICES.items()},
}
# Despite its name, it is the last norm.
_NAMES = decoder.ENDS | in_blocks(_LAYER) | {"token_embd_norm": "model.embedding_norm"}


def _config(metadata: Metadata, model_type: str, architecture: str) -> Fields:
    config = decoder.decoder_config(metadata, model_type, architecture)
    kv_heads = decoder.by_layer(metadata, "attention.head_count_kv")
    return config | {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "num_key_value_heads": max(kv_heads),
        "conv_L_cache": metadata["shortconv.l_cache"],
        "norm_eps": config["rms_norm_eps"],
    }


def _dense(metadata: Metadata) -> Fields:
    return _config(metadata, "lfm2", "Lfm2ForCausalLM") | {"block_auto_adjust_ff_dim": False}


def _moe(metadata: Metadata) -> Fields:
    metadata.require("expert_gating_func", 2)
    return _config(metadata, "lfm2_moe", "Lfm2MoeForCausalLM") | {
        "num_experts": metadata["expert_count"],
        "num_experts_per_tok": metadata["expert_used_count"],
        "moe_intermediate_size": metadata["expert_feed_forward_length"],
        "num_dense_layers": metadata.get("leading_dense_block_count", 0),
        "use_expert_bias": any("exp_probs_b" in name for name in metadata.tensors),
    }


def _undo(tensors: Tensors, config: Fields) -> None:
    decoder.unfuse(tensors, config)
    tensors.change(r"shortconv\.conv", decoder.with_one_channel)


ENTRIES = (
    Architecture("lfm2", _dense, _NAMES, _undo),
    Architecture("lfm2moe", _moe, _NAMES, _undo),
)
