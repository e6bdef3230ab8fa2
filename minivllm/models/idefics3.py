"""Idefics3 and SmolVLM: Llama, and a SigLIP vision tower that encodes an image as square tiles."""

from __future__ import annotations

import re
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from transformers.models.idefics3 import Idefics3VisionConfig, modeling_idefics3

from minivllm.config.multimodal import TEXT_ONLY
from minivllm.kernels.reference import Kernels
from minivllm.models.llama import LlamaForCausalLM
from minivllm.models.shape import require, size
from minivllm.models.tower import Tower


class Idefics3ForConditionalGeneration(LlamaForCausalLM):
    def __init__(self, fields: dict[str, Any], kernels: Kernels) -> None:
        require(fields.get("text_config") or {}, "model_type", "llama")
        super().__init__(fields, kernels)

        def build(config: Any) -> dict[str, nn.Module]:
            scale = size(fields, "scale_factor", 2)
            whole: Any = SimpleNamespace(
                scale_factor=scale, vision_config=config, text_config=self.shape
            )
            return {
                "vision_model": modeling_idefics3.Idefics3VisionTransformer(config),
                "connector": modeling_idefics3.Idefics3Connector(whole),
            }

        self.tower: Any = None
        if not fields.get(TEXT_ONLY):
            self.tower = Tower(kernels, Idefics3VisionConfig, fields, build)

    def embed_image(self, arrays: dict[str, Tensor]) -> Tensor:
        pixels = self.tower.pixels(arrays)
        side = int(pixels.shape[-1] ** 0.5)
        patches = self.tower.vision_model(pixels.unflatten(-1, (side, side))).last_hidden_state
        return self.tower.connector(patches)[0]

    def image_bytes(self, max_tokens: int) -> int:
        config = self.tower.config
        return self.tower.bytes_for((config.image_size // config.patch_size) ** 2)

    def own_name(self, stored: str) -> str | None:
        name, is_of_tower = re.subn(r"^model\.(?=vision_model|connector)", "tower.", stored)
        if is_of_tower:
            return name if self.tower else None
        return stored.replace("model.text_model.", "model.")
