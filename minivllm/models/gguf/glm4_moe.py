"""GLM-4.5 to 4.7 in GGUF, with their MTP block. GLM-4.7-Flash is stored as a DeepSeek."""

from __future__ import annotations

from minivllm.config.checkpoint.gguf.architecture import Architecture, in_blocks
from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.hf_fields import Fields
from minivllm.models.gguf import decoder, deepseek

_NAMES = deepseek.NAMES | in_blocks({"post_attention_norm": "post_attention_layernorm"})


def _config(metadata: Metadata) -> Fields:
    metadata.require("expert_gating_func", 2)
    config = decoder.decoder_config(metadata, "glm4_moe", "Glm4MoeForCausalLM")
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    config["use_qk_norm"] = "blk.0.attn_q_norm.weight" in metadata.tensors
    return config | deepseek.routed_expert_fields(metadata)


ENTRIES = (Architecture("glm4moe", _config, _NAMES, decoder.unfuse),)
