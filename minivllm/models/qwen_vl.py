"""What Qwen's vision models share: a native-resolution tower, M-RoPE positions and DeepStack."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from minivllm.config.multimodal import TEXT_ONLY
from minivllm.kernels.reference import Kernels
from minivllm.models.llama import LlamaForCausalLM
from minivllm.models.shape import require
from minivllm.protocol.errors import ConfigError


class QwenVL(LlamaForCausalLM):
    """A family's class also derives from its text model, which comes second among its bases."""

    tower_classes: ClassVar[tuple[str, str, str]]  # transformers' model type, config and model
    default_rope: ClassVar[dict[str, Any]]
    mrope_interleaved = True  # the axes take turns among the rotary pairs, instead of a run each
    deepstack: DeepStack | None = None

    def __init__(self, fields: dict[str, Any], kernels: Kernels) -> None:
        rope = self.default_rope | fields["rope_parameters"]
        super().__init__(fields | {"rope_parameters": rope}, kernels)
        self.tower: Any = None
        # M-RoPE gives a text token the same position on every axis, which is plain RoPE.
        if not fields.get(TEXT_ONLY):
            self.mrope_section = self._read_section(rope)
            self.tower = self._make_tower(fields)

    def embed_image(self, arrays: dict[str, Tensor]) -> Tensor:
        """[tokens, hidden]. With DeepStack, each of its layers adds `hidden` more columns."""
        patches = arrays["grid"].new_tensor([1, 1, 1])  # the grid is (frames, rows, columns)
        patches[1:] = arrays["grid"] * self.tower.config.spatial_merge_size
        out = self.tower.visual(self.tower.pixels(arrays).flatten(1), patches[None])
        if not self.deepstack:
            return out.pooler_output
        return torch.cat([out.pooler_output, *out.deepstack_features[: self.deepstack.depth]], 1)

    def image_bytes(self, max_tokens: int) -> int:
        return self.tower.bytes_for(max_tokens * self.tower.config.spatial_merge_size**2)

    def own_name(self, stored: str) -> str | None:
        name, is_of_tower = re.subn(r"^(model\.)?visual\b", "tower.visual", stored)
        if is_of_tower:
            return name if self.tower else None
        return super().own_name(stored.replace("model.language_model.", "model."))

    def _read_section(self, rope: dict[str, Any]) -> list[int]:
        require(rope, "mrope_interleaved", self.mrope_interleaved)
        section, wanted = rope["mrope_section"], "three numbers"
        is_valid = isinstance(section, list) and [*map(type, section)] == [int] * 3
        is_valid = is_valid and min(section) >= 0
        if not self.mrope_interleaved:  # interleaved, the time axis takes all pairs that are left
            wanted += f" that add up to half of {self.shape.head_dim}"
            is_valid = is_valid and 2 * sum(section) == self.shape.head_dim
        if not is_valid:
            raise ConfigError(
                f"The model's mrope_section must be {wanted}, got {section}. Fix config.json."
            )
        return section

    def _make_tower(self, fields: dict[str, Any]) -> nn.Module:
        # Imported late, as transformers takes seconds that a text-only engine need not spend.
        from minivllm.models.tower import Tower, their_classes

        config_class, visual = their_classes(*self.tower_classes)
        tower = Tower(self.kernels, config_class, fields, lambda config: {"visual": visual(config)})
        if (width := tower.config.out_hidden_size) != self.shape.hidden_size:
            raise ConfigError(
                f"The out_hidden_size of the model's vision_config is {width}, but its hidden_size "
                f"is {self.shape.hidden_size}. Fix config.json."
            )
        return tower


class DeepStack:
    """Adds features from inside the tower to image tokens, after each of the first few layers.

    The features have a fixed address and are zero for text, so one graph serves every step.
    """

    def __init__(self, kernels: Kernels, layers: Sequence[nn.Module]) -> None:
        self.kernels, self.depth = kernels, len(layers)
        self.features: Tensor | None = None  # [depth, max tokens, hidden]; MediaInputs fills it
        for index, layer in enumerate(layers):
            layer.register_forward_hook(functools.partial(self._add, index))

    def _add(
        self, index: int, _: nn.Module, __: Any, output: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        x, residual = output
        if self.features is not None:  # a draft model never sees images
            x = self.kernels.scale_and_add(x, 1, self.features[index, : x.shape[0]])
        return x, residual
