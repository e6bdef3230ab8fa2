"""Gemma 4 with its vision tower, which pools each square of patches into one token."""

from __future__ import annotations

import re
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from minivllm.config.multimodal import TEXT_ONLY
from minivllm.kernels.reference import Kernels
from minivllm.models.gemma4 import Gemma4ForCausalLM
from minivllm.models.shape import size

_MAX_IMAGE_TOKENS = 1120  # the largest max_soft_tokens that the image processor takes


class Gemma4ForConditionalGeneration(Gemma4ForCausalLM):
    def __init__(self, fields: dict[str, Any], kernels: Kernels) -> None:
        super().__init__(fields, kernels)
        self.tower: Any = None
        if fields.get(TEXT_ONLY):
            return
        self.tower = self._make_tower(fields)
        if self._ple_size:  # an image's tokens take the per-layer embeddings of the padding token
            self.image_lookup_id = fields.get("pad_token_id", 0)
        if fields.get("use_bidirectional_attention") == "vision":
            self.bidirectional_tokens = size(fields, "vision_soft_tokens_per_image", 280)

    def embed_image(self, arrays: dict[str, Tensor]) -> Tensor:
        """Unlike the embeddings of text, these are not scaled."""
        patches = self.tower.pixels(arrays).mT.flatten(1)  # a pixel's channels are adjacent
        pooled = self.tower.vision_tower(patches[None], arrays["positions"][None])
        return self.tower.embed_vision(pooled.last_hidden_state)

    def image_bytes(self, max_tokens: int) -> int:
        tokens = min(max_tokens, _MAX_IMAGE_TOKENS)
        patches = tokens * self.tower.config.pooling_kernel_size**2
        # Pooling builds a matrix [patches, tokens] in int64, and two more in float32.
        return self.tower.bytes_for(patches) + 16 * patches * tokens

    def own_name(self, stored: str) -> str | None:
        name, is_of_tower = re.subn(r"^(model\.)?(?=vision_tower|embed_vision)", "tower.", stored)
        return name if is_of_tower and self.tower else super().own_name(stored)

    def _make_tower(self, fields: dict[str, Any]) -> nn.Module:
        # Imported late, as transformers takes seconds that a text-only engine need not spend.
        from minivllm.models.tower import Tower, their_classes

        names = "Gemma4VisionConfig", "Gemma4VisionModel", "Gemma4MultimodalEmbedder"
        config_class, encoder, embedder = their_classes("gemma4", *names)
        text = SimpleNamespace(hidden_size=self.shape.hidden_size)

        def build(config: Any) -> dict[str, nn.Module]:
            return {"vision_tower": encoder(config), "embed_vision": embedder(config, text)}

        return Tower(self.kernels, config_class, fields, build)
