"""The mmproj file of Gemma 4. That of E2B and E4B also holds an audio tower, which is left out."""

from __future__ import annotations

from minivllm.config.checkpoint.gguf.architecture import Names, Projector, in_blocks
from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.gguf.tensors import Computed, Tensors, View
from minivllm.config.checkpoint.hf_fields import Fields
from minivllm.models.gguf.tower import tower_sizes, with_tower

# Beside its weight, each may have the limits that its inputs and outputs are clipped to.
_LINEARS: Names = {
    **{f"attn_{kind}": f"self_attn.{kind}_proj" for kind in "qkv"},
    **{f"ffn_{kind}": f"mlp.{kind}_proj" for kind in ("gate", "up", "down")},
    "attn_out": "self_attn.o_proj",
}
_LAYER: Names = _LINEARS | {
    **{f"{theirs}.weight": f"{own}.linear.weight" for theirs, own in _LINEARS.items()},
    "ln1": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_NAMES = in_blocks(_LAYER, "model.vision_tower.encoder.layers.{n}", "v.blk.{n}") | {
    "v.patch_embd": "model.vision_tower.patch_embedder.input_proj",
    "v.position_embd.weight": "model.vision_tower.patch_embedder.position_embedding_table",
    "v.std_bias": "model.vision_tower.std_bias",
    "v.std_scale": "model.vision_tower.std_scale",
    "mm.input_projection": "model.embed_vision.embedding_projection",
}
_TOKENS = {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>"}


def _config(vision: Metadata, text: Metadata, config: Fields) -> Fields:
    audio = (key for key in vision.header.values if key.startswith("clip.audio."))
    vision.ignore("vision.image_size", *(key.removeprefix("clip.") for key in audio))
    heads, tensors = vision["vision.attention.head_count"], vision.tensors
    tower = (tower_sizes(vision) | _preprocessor(vision)) | {
        "num_hidden_layers": vision["vision.block_count"],
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": tensors["v.blk.0.attn_q_norm.weight"].shape[0],
        "rms_norm_eps": vision["vision.attention.layer_norm_epsilon"],
        "position_embedding_size": tensors["v.position_embd.weight"].shape[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in tensors,
        "standardize": "v.std_bias" in tensors,
    }
    # The files do not say. Of the published models, only E2B and E4B read an image causally.
    if not config["hidden_size_per_layer_input"]:
        config["use_bidirectional_attention"] = "vision"
    config["pad_token_id"] = text.header.get("tokenizer.ggml.padding_token_id", 0)
    ids = {f"{field}_token_id": text.added_tokens[token] for field, token in _TOKENS.items()}
    return with_tower(
        config, "gemma4", "Gemma4ForConditionalGeneration", vision_config=tower, **ids
    )


def _preprocessor(vision: Metadata) -> Fields:
    vision.ignore("vision.image_mean", "vision.image_std")  # the tower normalizes pixels itself
    pooling = vision.get("vision.projector.scale_factor", 3)
    return {"patch_size": vision["vision.patch_size"], "pooling_kernel_size": pooling}


def _undo(tensors: Tensors, config: Fields) -> None:
    for name in [name for name in tensors if name.startswith(("a.", "mm.a."))]:
        del tensors[name]
    tensors.change(r"v\.patch_embd", _as_matrix)


def _as_matrix(kernel: View) -> Computed:
    """From a convolution [out, channel, y, x]. In the matrix, a pixel's channels are adjacent."""
    outputs, channels, height, width = kernel.shape
    shape = outputs, height * width * channels
    return kernel.map(lambda values: values.transpose(0, 2, 3, 1).reshape(shape), shape)


ENTRIES = (Projector("gemma4v", ("gemma4",), _config, _preprocessor, _NAMES, _undo),)
