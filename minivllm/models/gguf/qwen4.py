"""Qwen3.8-Flash-Next in GGUF. llama.cpp converts no other form of Qwen4."""

from __future__ import annotations

import itertools
import math

import numpy as np

from minivllm.config.checkpoint.gguf.architecture import Architecture, Names, in_blocks
from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.gguf.tensors import Computed, Tensors
from minivllm.config.checkpoint.hf_fields import Fields
from minivllm.models.gguf import decoder, qwen3_5

_CONNECTION = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
_CONNECTION["inject"] = "block_inject_weight"
_LAYER: Names = qwen3_5.LAYER | {
    **{f"hc_attn_{k}": f"attn_hyper_connection.{own}" for k, own in _CONNECTION.items()},
    **{f"hc_ffn_{k}": f"mlp_hyper_connection.{own}" for k, own in _CONNECTION.items()},
    **{f"ple_{k}": f"ple.{k}" for k in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    "ple_key": "ple.key_proj",
    "ple_value": "ple.value_proj",
    "ple_table": "ple.ple_embedding.ngram_embedding",
    "ple_multipliers": "ple.ple_embedding.layer_multipliers",
    "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
    "indexer.q_norm": "self_attn.indexer.q_layernorm",
    "indexer.k_norm": "self_attn.indexer.k_layernorm",
}
_NAMES = (decoder.ENDS | in_blocks(_LAYER)) | {
    f"output_hc_{k}": f"model.hyper_connection_mixer.{own}" for k, own in _CONNECTION.items()
}


def _config(metadata: Metadata) -> Fields:
    config = qwen3_5.hybrid_config(metadata, "qwen4_exp_text", "Qwen4ExpForCausalLM")
    (ratio,) = set(metadata["attention.compress_ratios"]) - {0}
    own = {
        "output_gate_type": "sigmoid",  # the file does not say, and llama.cpp knows no other
        "hc_count": metadata["hyper_connection.count"],
        "hc_lowrank": metadata["hyper_connection.low_rank"],
        "indexer_n_heads": metadata["attention.indexer.head_count"],
        "indexer_kv_heads": 1,
        "indexer_head_dim": metadata["attention.indexer.key_length"],
        "indexer_budget": metadata["attention.indexer.top_k"],
        "indexer_compress_ratio": ratio,
    }
    return config | qwen3_5.shared_expert_fields(metadata) | own | _ngram_fields(metadata)


def _ngram_fields(metadata: Metadata) -> Fields:
    if not metadata.get("ple.layers"):
        return {"ple_layer_ids": []}
    metadata.ignore("ple.image_token_id", "embedding_length_per_layer_input")
    (layer,), sizes = metadata["ple.layers"], metadata["ple.head_vocab_sizes"]
    num_rows, width = metadata.tensors["per_layer_token_embd.weight"].shape
    # The model derives the heads' rows from the first head's, so the file must agree with that.
    numbers = itertools.count(min(sizes[0], num_rows))
    primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    if sizes != list(itertools.islice(primes, len(sizes))):
        raise ValueError("the sizes of its n-gram heads are not consecutive primes")
    metadata.require("ple.head_offsets", [0, *itertools.accumulate(sizes[:-1])])
    return {
        "ple_layer_ids": [layer + 1],
        "ngram_size": metadata["ple.ngram_size"],
        "heads_per_ngram": metadata["ple.heads_per_ngram"],
        "ple_conv_kernel_size": metadata["ple.conv_kernel"],
        "ple_embed_dim": len(sizes) * width,
        "ngram_vocab_size_base": sizes[0],
        "make_ngram_vocab_size_divisible_by": num_rows,
        "eos_token_id": metadata["ple.eos_token_id"],
        "ple_layer_multipliers": metadata["ple.layer_multipliers"],  # for `_undo`
    }


def _undo(tensors: Tensors, config: Fields) -> None:
    for block in ("hc_attn", "hc_ffn"):
        parts = {f"{block}_down": config["hc_lowrank"], f"{block}_inject": config["hc_count"]}
        tensors.split(f"{block}_down_inject", parts)
    tensors.join(("indexer.q_proj", "indexer.k_proj"), "indexer.qk_proj")
    for number in config["ple_layer_ids"]:
        block, values = f"blk.{number - 1}", np.array(config["ple_layer_multipliers"], np.int64)
        tensors.rename("per_layer_token_embd", f"{block}.ple_table")
        tensors[f"{block}.ple_multipliers"] = Computed(values.shape, values.copy, dtype="I64")
    qwen3_5.undo_qwen3_5(tensors, config)


ENTRIES = (Architecture("qwen4exp", _config, _NAMES, _undo),)
