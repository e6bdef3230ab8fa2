"""Llama in GGUF. llama.cpp stores Mistral under the same name, without its sliding window."""

from __future__ import annotations

import numpy as np

from minivllm.config.checkpoint.gguf.architecture import Architecture
from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.gguf.tensors import Tensors, View
from minivllm.config.checkpoint.hf_fields import Fields
from minivllm.models.gguf.decoder import NAMES, decoder_config, unfuse


def llama_config(metadata: Metadata) -> Fields:
    config = decoder_config(metadata, "llama", "LlamaForCausalLM")
    metadata.ignore("expert_count", "expert_used_count")  # a file with experts is a Mixtral
    if "rope_freqs.weight" in metadata.tensors:
        # Llama 3's scaling is stored as a divisor for each frequency, which is LongRoPE's form.
        if config["rope_parameters"]["rope_type"] != "default":
            raise ValueError("it has both rope_freqs and a rotary scaling")
        divisors = metadata.vector("rope_freqs.weight")
        config["rope_parameters"] |= {
            "rope_type": "longrope",
            "short_factor": divisors,
            "long_factor": divisors,
            "factor": 1.0,
            "original_max_position_embeddings": metadata["context_length"],
        }
    return config | {"mlp_bias": "blk.0.ffn_down.bias" in metadata.tensors}


def undo_llama(tensors: Tensors, config: Fields) -> None:
    unfuse(tensors, config)
    tensors.drop("rope_freqs")
    tensors.change("attn_q|attn_k", lambda tensor: _in_halves(tensor, config["head_dim"]))


def _in_halves(tensor: View, head_dim: int) -> View:
    """llama.cpp rotates neighbouring rows of a head, and transformers the head's two halves."""
    pairs = np.arange(tensor.shape[0]).reshape(-1, head_dim // 2, 2)
    return tensor.reorder_rows(pairs.swapaxes(1, 2).ravel())


ENTRIES = (Architecture("llama", llama_config, NAMES, undo_llama),)
