"""The mmproj file of Idefics3 and SmolVLM, whose text model is stored as a Llama."""

from __future__ import annotations

from minivllm.config.checkpoint.gguf.architecture import Names, Projector, in_blocks
from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.hf_fields import Fields
from minivllm.models.gguf.tower import normalization, tower_sizes, unswap_mlp, with_tower

_LAYER: Names = {
    "ln1": "layer_norm1",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_out": "self_attn.out_proj",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_NAMES = in_blocks(_LAYER, "model.vision_model.encoder.layers.{n}", "v.blk.{n}") | {
    "v.patch_embd": "model.vision_model.embeddings.patch_embedding",
    "v.position_embd": "model.vision_model.embeddings.position_embedding",
    "v.post_ln": "model.vision_model.post_layernorm",
    "mm.model.fc": "model.connector.modality_projection.proj",
}


def _config(vision: Metadata, text: Metadata, config: Fields) -> Fields:
    tower = tower_sizes(vision) | {
        "num_hidden_layers": vision["vision.block_count"],
        "num_attention_heads": vision["vision.attention.head_count"],
        "image_size": vision["vision.image_size"],
        "layer_norm_eps": vision["vision.attention.layer_norm_epsilon"],
    }
    return with_tower(
        config,
        "idefics3",
        "Idefics3ForConditionalGeneration",
        vision_config=tower,
        scale_factor=vision["vision.projector.scale_factor"],
        image_token_id=text.added_tokens["<image>"],
    )


def _preprocessor(vision: Metadata) -> Fields:
    tile = vision["vision.image_size"]
    edges = {"size": vision.get("vision.preproc_image_size", 4 * tile), "max_image_size": tile}
    return normalization(vision) | {name: {"longest_edge": edge} for name, edge in edges.items()}


ENTRIES = (
    Projector(
        "idefics3", ("llama",), _config, _preprocessor, _NAMES, unswap_mlp, "model.text_model."
    ),
)
