"""GPT-2 in GGUF, whose converter transposes the matrices to [out, in]."""

from __future__ import annotations

from minivllm.config.checkpoint.gguf.architecture import Architecture, Names, in_blocks
from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.gguf.tensors import Tensors
from minivllm.config.checkpoint.hf_fields import Fields

_LAYER: Names = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_NAMES = in_blocks(_LAYER, "transformer.h.{n}") | {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
}


def _config(metadata: Metadata) -> Fields:
    return {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "vocab_size": metadata.tensors["token_embd.weight"].shape[0],
        "n_positions": metadata["context_length"],
        "n_embd": metadata["embedding_length"],
        "n_inner": metadata["feed_forward_length"],
        "n_layer": metadata["block_count"],
        "n_head": metadata["attention.head_count"],
        "layer_norm_epsilon": metadata["attention.layer_norm_epsilon"],
        "tie_word_embeddings": "output.weight" not in metadata.tensors,
        "bos_token_id": metadata.header.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": metadata.header.get("tokenizer.ggml.eos_token_id"),
    }


def _undo(tensors: Tensors, config: Fields) -> None:
    matrices = "attn_qkv|attn_output|ffn_up|ffn_down"
    tensors.change(matrices, lambda t: t.transposed() if len(t.shape) == 2 else t)


ENTRIES = (Architecture("gpt2", _config, _NAMES, _undo),)
