"""Qwen2.5-VL: Qwen2, a native-resolution vision tower, and M-RoPE positions on three axes."""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor
from transformers.models.qwen2_5_vl import Qwen2_5_VLVisionConfig, modeling_qwen2_5_vl

from minivllm.kernels.reference import Kernels
from minivllm.models.qwen2 import Qwen2ForCausalLM
from minivllm.models.tower import Tower
from minivllm.protocol.errors import ConfigError


class Qwen2_5_VLForConditionalGeneration(Qwen2ForCausalLM):
    def __init__(self, fields: dict[str, Any], kernels: Kernels) -> None:
        rope = {"rope_theta": 1_000_000, "mrope_section": [16, 24, 24]} | fields["rope_parameters"]
        super().__init__(fields | {"rope_parameters": rope}, kernels)
        self.mrope_section = section = rope["mrope_section"]
        is_list = isinstance(section, list) and [*map(type, section)] == [int] * 3
        if not is_list or 2 * sum(section) != self.shape.head_dim:
            raise ConfigError(
                f"The model's mrope_section must be three numbers that add up to half of "
                f"{self.shape.head_dim}, got {section}. Fix config.json."
            )
        visual = modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel
        self.tower: Any = Tower(
            kernels, Qwen2_5_VLVisionConfig, fields, lambda config: {"visual": visual(config)}
        )

    def embed_image(self, arrays: dict[str, Tensor]) -> Tensor:
        patches = arrays["grid"].new_tensor([1, 1, 1])  # the grid is (frames, rows, columns)
        patches[1:] = arrays["grid"] * self.tower.config.spatial_merge_size
        return self.tower.visual(self.tower.pixels(arrays).flatten(1), patches[None]).pooler_output

    def image_bytes(self, max_tokens: int) -> int:
        return self.tower.bytes_for(max_tokens * self.tower.config.spatial_merge_size**2)

    def own_name(self, stored: str) -> str | None:
        stored = re.sub(r"^(model\.)?visual\b", "tower.visual", stored)
        return stored.replace("model.language_model.", "model.")
