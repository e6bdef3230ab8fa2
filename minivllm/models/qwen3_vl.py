"""Qwen3-VL, dense and MoE: Qwen3 with a vision tower, interleaved M-RoPE and DeepStack."""

from __future__ import annotations

from typing import Any, ClassVar

from minivllm.config.sharding import stage_layers
from minivllm.kernels.reference import Kernels
from minivllm.models.qwen3 import Qwen3ForCausalLM
from minivllm.models.qwen3_moe import Qwen3MoeForCausalLM
from minivllm.models.qwen_vl import DeepStack, QwenVL
from minivllm.models.shape import require
from minivllm.protocol.errors import ConfigError


class _Qwen3VL(QwenVL):
    tower_classes = ("qwen3_vl", "Qwen3VLVisionConfig", "Qwen3VLVisionModel")
    default_rope: ClassVar = {"rope_theta": 500_000, "mrope_section": [24, 20, 20]}

    def __init__(self, fields: dict[str, Any], kernels: Kernels) -> None:
        # The text models have these settings, but transformers' Qwen3-VL would ignore them.
        require(fields, "use_sliding_window", False)
        require(fields, "norm_topk_prob", True)
        super().__init__(fields, kernels)
        if not self.tower:
            return
        config, layers, ranks = self.tower.config, list(self.model.layers), kernels.ranks
        depth = sum(block in config.deepstack_visual_indexes for block in range(config.depth))
        self.deepstack = DeepStack(kernels, layers[:depth])
        first = len(stage_layers(len(layers), ranks.pp_size, ranks.layer_partition)[0])
        if first < self.deepstack.depth:
            raise ConfigError(
                f"Images enter the model's first {self.deepstack.depth} layers, and the first "
                f"pipeline stage, which has the vision tower, holds only {first}. Lower "
                "--pipeline-parallel-size, or pass --language-model-only."
            )


class Qwen3VLForConditionalGeneration(_Qwen3VL, Qwen3ForCausalLM):
    pass


class Qwen3VLMoeForConditionalGeneration(_Qwen3VL, Qwen3MoeForCausalLM):
    may_transpose_experts = True
