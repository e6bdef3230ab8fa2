"""Mixtral, Ministral 3, Mistral Small 3 and Mistral 4 in GGUF. Mistral 7B is stored as a Llama."""

from __future__ import annotations

from minivllm.config.checkpoint.gguf.architecture import Architecture, Names, in_blocks
from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.hf_fields import Fields
from minivllm.models.gguf import decoder, deepseek
from minivllm.models.gguf.llama import llama_config, undo_llama

_MATRICES = {"gate": "w1", "down": "w2", "up": "w3"}
_EXPERTS: Names = {
    "ffn_gate_inp": "gate",
    **{f"ffn_{kind}_exps": f"experts.{{e}}.{own}" for kind, own in _MATRICES.items()},
    # Until April 2024, each of Mixtral's 8 experts had tensors of its own.
    **{f"ffn_{k}.{e}": f"experts.{e}.{own}" for k, own in _MATRICES.items() for e in range(8)},
}
_MIXTRAL_NAMES = decoder.NAMES | in_blocks(_EXPERTS, "model.layers.{n}.block_sparse_moe")
_QUERY_SCALING = "attention.temperature_scale"


def _mixtral(metadata: Metadata) -> Fields:
    return llama_config(metadata) | {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "num_local_experts": metadata["expert_count"],
        "num_experts_per_tok": metadata["expert_used_count"],
    }


def _mistral3(metadata: Metadata) -> Fields:
    beta = metadata.get(_QUERY_SCALING)
    name = "Ministral3" if beta else "Mistral"
    config = decoder.decoder_config(metadata, name.lower(), f"{name}ForCausalLM")
    if beta:
        config["rope_parameters"]["llama_4_scaling_beta"] = beta
    if multiplier := metadata.get("rope.scaling.yarn_log_multiplier"):
        config["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return config | {"sliding_window": None}


def _mistral4(metadata: Metadata) -> Fields:
    metadata.require("expert_gating_func", 1)
    config = deepseek.latent_config(metadata, "mistral4", "Mistral4ForCausalLM")
    rope = config["rope_parameters"]
    metadata.require("attention.temperature_length", rope["original_max_position_embeddings"])
    # From a checkpoint of transformers, the converter leaves out the published value.
    rope["llama_4_scaling_beta"] = metadata.get(_QUERY_SCALING, 0.1)
    return config


ENTRIES = (
    Architecture(
        "llama", _mixtral, _MIXTRAL_NAMES, undo_llama, lambda file: bool(file.get("expert_count"))
    ),
    Architecture("mistral3", _mistral3, decoder.NAMES, undo_llama),
    Architecture("mistral4", _mistral4, deepseek.NAMES, deepseek.undo_latent),
    # Converted from Mistral's own format, the same model gets DeepSeek's name.
    Architecture(
        "deepseek2",
        _mistral4,
        deepseek.NAMES,
        deepseek.undo_latent,
        lambda file: bool(file.get(_QUERY_SCALING)),
    ),
)
