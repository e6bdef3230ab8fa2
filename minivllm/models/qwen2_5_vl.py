"""Qwen2.5-VL: Qwen2, a native-resolution vision tower, and M-RoPE positions on three axes."""

from __future__ import annotations

from typing import ClassVar

from minivllm.models.qwen2 import Qwen2ForCausalLM
from minivllm.models.qwen_vl import QwenVL


class Qwen2_5_VLForConditionalGeneration(QwenVL, Qwen2ForCausalLM):
    tower_classes = (
        "qwen2_5_vl",
        "Qwen2_5_VLVisionConfig",
        "Qwen2_5_VisionTransformerPretrainedModel",
    )
    default_rope: ClassVar = {"rope_theta": 1_000_000, "mrope_section": [16, 24, 24]}
    mrope_interleaved = False
