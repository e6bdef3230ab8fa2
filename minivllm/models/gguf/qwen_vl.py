"""The mmproj files of Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

from __future__ import annotations

from functools import partial

import numpy as np

from minivllm.config.checkpoint.gguf.architecture import Names, Projector, in_blocks
from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.gguf.tensors import Computed, Tensors
from minivllm.config.checkpoint.hf_fields import Fields
from minivllm.models.gguf.tower import normalization, tower_sizes, unswap_mlp, with_tower

# The text model's GGUF architecture -> the whole model's type and the start of its class's name
_MODELS = {
    "qwen2vl": ("qwen2_5_vl", "Qwen2_5_VL"),
    "qwen3vl": ("qwen3_vl", "Qwen3VL"),
    "qwen3vlmoe": ("qwen3_vl_moe", "Qwen3VLMoe"),
    "qwen35": ("qwen3_5", "Qwen3_5"),
    "qwen35moe": ("qwen3_5_moe", "Qwen3_5Moe"),
}


def _names(mlp: Names, others: Names) -> Names:
    layer = {"ln1": "norm1", "attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln2": "norm2"}
    names = in_blocks(layer | mlp, "blocks.{n}", "v.blk.{n}") | others
    names["v.patch_embd"] = "patch_embed.proj"
    return {theirs: f"model.visual.{own}" for theirs, own in names.items()}


_QWEN2_5_NAMES = _names(
    {f"ffn_{kind}": f"mlp.{kind}_proj" for kind in ("gate", "up", "down")},
    {"v.post_ln": "merger.ln_q", "mm.{n}": "merger.mlp.{n}"},
)
_MERGER: Names = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
_QWEN3_NAMES = _names(
    {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"},
    {"v.post_ln": "merger.norm", "mm.0": "merger.linear_fc1", "mm.2": "merger.linear_fc2"}
    | {"v.position_embd": "pos_embed"}
    | in_blocks(_MERGER, "deepstack_merger_list.{n}", "deepstack.{n}"),
)


def _config(vision: Metadata, text: Metadata, config: Fields, **own: object) -> Fields:
    # The first is made up by the converter. The second is the text model's, and not the tower's.
    vision.ignore("vision.image_size", "vision.attention.layer_norm_epsilon")
    model_type, name = _MODELS[text.architecture]
    config["model_type"] = f"{model_type}_text"
    config["rope_parameters"]["mrope_section"] = text["rope.dimension_sections"][:3]
    tower = tower_sizes(vision) | {
        "depth": vision["vision.block_count"],
        "num_heads": vision["vision.attention.head_count"],
        "out_hidden_size": vision["vision.projection_dim"],
        "spatial_merge_size": vision.get("vision.spatial_merge_size", 2),
    }
    tokens = {"image": "image_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    ids = {f"{field}_token_id": text.added_tokens[f"<|{t}|>"] for field, t in tokens.items()}
    whole = f"{name}ForConditionalGeneration"
    return with_tower(config, model_type, whole, vision_config=tower | own, **ids)


def _qwen2_5(vision: Metadata, text: Metadata, config: Fields) -> Fields:
    period, window = vision["vision.n_wa_pattern"], vision.get("vision.window_size", 112)
    full = list(range(period - 1, vision["vision.block_count"], period))
    return _config(vision, text, config, fullatt_block_indexes=full, window_size=window)


def _qwen3(vision: Metadata, text: Metadata, config: Fields) -> Fields:
    feeds = np.flatnonzero(vision.get("vision.is_deepstack_layers", [])).tolist()
    positions = vision.tensors["v.position_embd.weight"].shape[0]
    own = {"deepstack_visual_indexes": feeds, "num_position_embeddings": positions}
    return _config(vision, text, config, **own)


def _preprocessor(vision: Metadata, pixels: tuple[int, int]) -> Fields:
    """Most files lack an image's limits. `pixels` are those that the family is published with."""
    return normalization(vision) | {
        "patch_size": vision["vision.patch_size"],
        "merge_size": vision.get("vision.spatial_merge_size", 2),
        "size": {
            "shortest_edge": vision.get("vision.image_min_pixels", pixels[0]),
            "longest_edge": vision.get("vision.image_max_pixels", pixels[1]),
        },
    }


def _undo(tensors: Tensors, config: Fields) -> None:
    unswap_mlp(tensors, config)
    tensors.join(("attn_q", "attn_k", "attn_v"), "attn_qkv")
    # A patch spans two frames, and llama.cpp has a 2D convolution for each.
    frames = tensors.pop("v.patch_embd.weight"), tensors.pop("v.patch_embd.weight.1")
    shape = (*frames[0].shape[:2], 2, *frames[1].shape[2:])
    tensors["v.patch_embd.weight"] = Computed(shape, lambda *x: np.stack(x, 2), frames)
    for index, block in enumerate(config["vision_config"].get("deepstack_visual_indexes", ())):
        tensors.rename(f"v.deepstack.{block}.", f"deepstack.{index}.")


ENTRIES = (
    Projector(
        "qwen2.5vl_merger",
        ("qwen2vl",),
        _qwen2_5,
        partial(_preprocessor, pixels=(56**2, 3584**2)),
        _QWEN2_5_NAMES,
        _undo,
    ),
    Projector(
        "qwen3vl_merger",
        ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"),
        _qwen3,
        partial(_preprocessor, pixels=(256**2, 4096**2)),
        _QWEN3_NAMES,
        _undo,
    ),
)
