"""Nemotron-H and Nemotron 3 in GGUF. An MTP block is left out, as the model has no use for it."""

from __future__ import annotations

import math

import numpy as np

from minivllm.config.checkpoint.gguf.architecture import Architecture, Names, in_blocks
from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.gguf.tensors import Tensors
from minivllm.config.checkpoint.hf_fields import Fields
from minivllm.models.gguf import decoder
from minivllm.models.gguf.deepseek import routed_expert_fields
from minivllm.models.gguf.llama import undo_llama

_MIXER: Names = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
    **{f"attn_{kind}": f"{kind}_proj" for kind in "qkv"},
    "attn_output": "o_proj",
    "ffn_gate_inp": "gate",
    "exp_probs_b.bias": "gate.e_score_correction_bias",
    "ffn_latent_down": "fc1_latent_proj",
    "ffn_latent_up": "fc2_latent_proj",
    **{f"ffn_{kind}": f"{kind}_proj" for kind in ("up", "down")},
    **{f"ffn_{kind}_exps": f"experts.{{e}}.{kind}_proj" for kind in ("up", "down")},
    **{f"ffn_{kind}_shexp": f"shared_experts.{kind}_proj" for kind in ("up", "down")},
}
_NAMES = in_blocks(_MIXER, "backbone.layers.{n}.mixer") | {
    "blk.{n}.attn_norm": "backbone.layers.{n}.norm",
    "token_embd": "backbone.embeddings",
    "output_norm": "backbone.norm_f",
    "output": "lm_head",
}
# A matrix that only one kind of layer has -> its letter. Any other layer is an MLP.
_LETTERS = {"ssm_in": "M", "attn_output": "*", "ffn_gate_inp": "E"}


def _dense(metadata: Metadata) -> Fields:
    config = decoder.decoder_config(metadata, "nemotron_h", "NemotronHForCausalLM")
    del config["rope_parameters"]
    tensors, heads = metadata.tensors, metadata["ssm.time_step_rank"]
    letters = (
        next((own for kind, own in _LETTERS.items() if f"blk.{i}.{kind}.weight" in tensors), "-")
        for i in range(config["num_hidden_layers"])
    )
    eps = config.get("rms_norm_eps") or metadata["attention.layer_norm_epsilon"]
    return config | {
        "hybrid_override_pattern": "".join(letters),
        "num_key_value_heads": max(decoder.by_layer(metadata, "attention.head_count_kv")),
        "intermediate_size": max(decoder.by_layer(metadata, "feed_forward_length")),
        "layer_norm_epsilon": eps,
        "n_groups": metadata["ssm.group_count"],
        "mamba_num_heads": heads,
        "mamba_head_dim": metadata["ssm.inner_size"] // heads,
        "ssm_state_size": metadata["ssm.state_size"],
        "conv_kernel": metadata["ssm.conv_kernel"],
        "use_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in tensors),
        "mlp_bias": any(name.endswith("ffn_down.bias") for name in tensors),
    }


def _moe(metadata: Metadata) -> Fields:
    metadata.require("expert_gating_func", 2)
    return (_dense(metadata) | routed_expert_fields(metadata)) | {
        "moe_shared_expert_intermediate_size": metadata["expert_shared_feed_forward_length"],
        "moe_latent_size": metadata.get("moe_latent_size") or None,
    }


def _undo(tensors: Tensors, config: Fields) -> None:
    for name in [n for n in tensors if n.startswith(f"blk.{config['num_hidden_layers']}.")]:
        del tensors[name]
    undo_llama(tensors, config)  # the converter reorders the heads' rows, although none rotates
    tensors.change("ssm_a", lambda t: t.map(lambda a: np.log(-a).ravel(), (math.prod(t.shape),)))
    tensors.change("ssm_d|ssm_norm", lambda t: t.reshape(math.prod(t.shape)))
    tensors.change("ssm_conv1d", decoder.with_one_channel)


ENTRIES = (
    Architecture("nemotron_h", _dense, _NAMES, _undo),
    Architecture("nemotron_h_moe", _moe, _NAMES, _undo),
)
