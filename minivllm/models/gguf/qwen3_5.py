"""Qwen3.5, dense and MoE, and Qwen3-Next in GGUF, with their MTP heads."""

from __future__ import annotations

import numpy as np

from minivllm.config.checkpoint.gguf.architecture import Architecture, Names, in_blocks
from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.gguf.tensors import Tensors, swapped_axes
from minivllm.config.checkpoint.hf_fields import Fields
from minivllm.models.gguf import decoder
from minivllm.models.gguf.qwen import FOR_IMAGES, dense_layers

LAYER: Names = (decoder.ATTENTION | decoder.MLP | decoder.EXPERTS) | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_MTP: Names = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}
_NAMES = (decoder.ENDS | in_blocks(LAYER)) | (
    in_blocks(LAYER, "mtp.layers.{n}", "mtp.blk.{n}") | in_blocks(_MTP, "mtp", "mtp.blk.{n}")
)


def hybrid_config(metadata: Metadata, model_type: str, architecture: str) -> Fields:
    metadata.ignore(*FOR_IMAGES, "full_attention_interval", "attention.recurrent_layers")
    config = decoder.decoder_config(metadata, model_type, architecture)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    layers, value_heads = range(config["num_hidden_layers"]), metadata["ssm.time_step_rank"]
    is_linear = (f"blk.{index}.ssm_a" in metadata.tensors for index in layers)
    return config | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in is_linear],
        "linear_conv_kernel_dim": metadata["ssm.conv_kernel"],
        "linear_num_key_heads": metadata["ssm.group_count"],
        "linear_key_head_dim": metadata["ssm.state_size"],
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": metadata["ssm.inner_size"] // value_heads,
    }


def shared_expert_fields(metadata: Metadata) -> Fields:
    shared = metadata["expert_shared_feed_forward_length"]
    return decoder.expert_fields(metadata) | {"shared_expert_intermediate_size": shared}


def _dense(metadata: Metadata) -> Fields:
    return hybrid_config(metadata, "qwen3_5_text", "Qwen3_5ForCausalLM")


def _moe(metadata: Metadata) -> Fields:
    """Qwen3-Next too. It differs only in fusing matrices, which the converter has taken apart."""
    config = hybrid_config(metadata, "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM")
    dense = {"mlp_only_layers": dense_layers(metadata, config)}
    return config | shared_expert_fields(metadata) | dense


def undo_qwen3_5(tensors: Tensors, config: Fields) -> None:
    """llama.cpp has the first value head of every key head, then every second one, and so on."""
    heads, group, key_dim, value_dim = _sizes(config)
    keys, values = 2 * heads * key_dim, heads * group * value_dim
    tensors.split("attn_qkv_gate", {"attn_qkv": keys + values, "attn_gate": values})
    tensors.split("ssm_beta_alpha", {"ssm_beta": heads * group, "ssm_alpha": heads * group})
    _unfuse_attention(tensors, config)
    if group > 1:
        by_head, by_row = swapped_axes(group, heads), swapped_axes(group, heads, value_dim)
        after_keys = np.concatenate([np.arange(keys), keys + by_row])
        tensors.change("attn_qkv|ssm_conv1d", lambda t: t.reorder_rows(after_keys))
        tensors.change("attn_gate", lambda t: t.reorder_rows(by_row))
        tensors.change("ssm_beta|ssm_alpha|ssm_a|ssm_dt", lambda t: t.reorder_rows(by_head))
        tensors.change("ssm_out", lambda t: t.reorder_columns(by_row))
    _undo_both(tensors, config)


def _undo_qwen3_next(tensors: Tensors, config: Fields) -> None:
    """Some matrices hold all parts of one key head, and then those of the next."""
    heads, group, key_dim, value_dim = _sizes(config)
    keys, values = 2 * heads * key_dim, heads * group * value_dim

    def by_part(*widths: int) -> np.ndarray:
        rows = np.arange(heads * sum(widths)).reshape(heads, -1)
        return np.concatenate([part.ravel() for part in np.hsplit(rows, np.cumsum(widths))])

    _unfuse_attention(tensors, config)
    qkvz = by_part(key_dim, key_dim, group * value_dim, group * value_dim)
    tensors.change("ssm_in", lambda t: t.reorder_rows(qkvz))  # only older files have it
    tensors.split("ssm_in", {"attn_qkv": keys + values, "attn_gate": values})
    tensors.change("ssm_ba", lambda t: t.reorder_rows(by_part(group, group)))
    tensors.split("ssm_ba", {"ssm_beta": heads * group, "ssm_alpha": heads * group})
    _undo_both(tensors, config)


def _undo_both(tensors: Tensors, config: Fields) -> None:
    decoder.unfuse_experts(tensors)
    tensors.drop(r"nextn\.(embed_tokens|shared_head_head)")  # copies of the model's
    tensors.change(r"(?!ssm_).*norm(_key|_query|_conv)?", lambda t: t.map(lambda w: w - 1))
    tensors.change("ssm_a", lambda t: t.map(lambda a: np.log(-a)))
    tensors.change(".*_conv1d", decoder.with_one_channel)
    tensors.change("ffn_gate_inp_shexp", lambda t: t.reshape(1, t.shape[-1]))
    tensors.rename(f"blk.{config['num_hidden_layers']}.", "mtp.blk.0.")


def _unfuse_attention(tensors: Tensors, config: Fields) -> None:
    """With --fuse-qkv, an attention layer's matrix has the name of a linear layer's."""
    for name in [name for name in tensors if ".attn_qkv." in name]:
        if f"{name.partition('attn_qkv')[0]}ssm_a" not in tensors:
            tensors[name.replace("attn_qkv", "fused")] = tensors.pop(name)
    queries, keys = (
        config[f"num_{k}_heads"] * config["head_dim"] for k in ("attention", "key_value")
    )
    tensors.split("fused", {"attn_q": 2 * queries, "attn_k": keys, "attn_v": keys})


def _sizes(config: Fields) -> tuple[int, int, int, int]:
    heads = config["linear_num_key_heads"]
    dims = config["linear_key_head_dim"], config["linear_value_head_dim"]
    return heads, config["linear_num_value_heads"] // heads, *dims


ENTRIES = (
    Architecture("qwen35", _dense, _NAMES, undo_qwen3_5),
    Architecture("qwen35moe", _moe, _NAMES, undo_qwen3_5),
    Architecture("qwen3next", _moe, _NAMES, _undo_qwen3_next),
)
