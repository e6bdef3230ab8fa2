"""The settings and tensor names that llama.cpp gives nearly every vision tower."""

from __future__ import annotations

from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.gguf.tensors import Tensors
from minivllm.config.checkpoint.hf_fields import Fields


def with_tower(text: Fields, model_type: str, architecture: str, **fields: object) -> Fields:
    """A vision model's config.json. `fields` has its vision_config and its tokens' ids."""
    del text["architectures"]
    own = {"architectures": [architecture], "model_type": model_type, "text_config": text}
    return own | {"tie_word_embeddings": text["tie_word_embeddings"]} | fields


def tower_sizes(vision: Metadata) -> Fields:
    # The projector's type implies its activation. Older files have a wrong width for the MLP.
    vision.ignore("use_gelu", "use_silu", "vision.feed_forward_length")
    width, matrix = vision["vision.embedding_length"], vision.tensors["v.blk.0.ffn_up.weight"]
    if vision["vision.block_count"] > len(vision.tensors):
        raise ValueError(f"it claims {vision['vision.block_count']:,} blocks")
    return {
        "hidden_size": width,
        "intermediate_size": sum(matrix.shape) - width,
        "patch_size": vision["vision.patch_size"],
    }


def normalization(vision: Metadata) -> Fields:
    """For preprocessor_config.json."""
    return {name: vision[f"vision.{name}"] for name in ("image_mean", "image_std")}


def unswap_mlp(tensors: Tensors, config: Fields) -> None:
    """Until May 2025, the converter gave a tower's up and down projections each other's names."""
    if tensors["v.blk.0.ffn_down.weight"].shape[0] != config["vision_config"]["hidden_size"]:
        ups, downs = list(tensors.find("ffn_up")), list(tensors.find("ffn_down"))
        for kind, found in ("ffn_down", ups), ("ffn_up", downs):
            tensors.update({prefix + kind + suffix: tensor for prefix, suffix, tensor in found})
