"""gpt-oss in GGUF, whose converter takes the experts' gate and up projections apart."""

from __future__ import annotations

from minivllm.config.checkpoint.gguf.architecture import Architecture, Names, in_blocks
from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.gguf.tensors import Interleaved, Tensors
from minivllm.config.checkpoint.hf_fields import Fields
from minivllm.models.gguf import decoder

_LAYER: Names = decoder.ATTENTION | {
    "attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.router",
    "gate_up.weight": "mlp.experts.gate_up_proj",
    "gate_up.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
}


def _config(metadata: Metadata) -> Fields:
    config = decoder.decoder_config(metadata, "gpt_oss", "GptOssForCausalLM")
    config["rope_parameters"].setdefault("truncate", False)  # as published; most files lack it
    return config | {
        "intermediate_size": metadata["expert_feed_forward_length"],
        "num_local_experts": metadata["expert_count"],
        "num_experts_per_tok": metadata["expert_used_count"],
        "sliding_window": metadata["attention.sliding_window"],
        "layer_types": decoder.sliding_layers(metadata, period=2),
    }


def _undo(tensors: Tensors, config: Fields) -> None:
    decoder.unfuse(tensors, config)
    for prefix, suffix, gate in tensors.find("ffn_gate_exps"):
        up = tensors.pop(f"{prefix}ffn_up_exps{suffix}")
        tensors[f"{prefix}gate_up{suffix}"] = Interleaved.of(gate, up)
    tensors.change("ffn_down_exps", Interleaved.of)


ENTRIES = (Architecture("gpt-oss", _config, decoder.ENDS | in_blocks(_LAYER), _undo),)
