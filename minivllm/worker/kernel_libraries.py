"""Turns on the libraries that flags choose in place of Triton kernels, or refuses them."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, cast

from torch import nn

from minivllm.config import VllmConfig
from minivllm.kernels.reference import Kernels
from minivllm.layers.delta_net import DeltaRule
from minivllm.layers.linear import Linear
from minivllm.layers.moe import SparseMLP
from minivllm.protocol.errors import ConfigError

if TYPE_CHECKING:
    from minivllm.kernels.triton.backend import TritonKernels

logger = logging.getLogger(__name__)


def refuse_libraries(config: VllmConfig, reason: str) -> None:
    for flag, library in config.device_config.kernel_libraries.items():
        raise ConfigError(f"{flag} {library} {reason}. Leave it out.")


def with_libraries(kernels: Kernels, config: VllmConfig) -> Kernels:
    options = config.device_config
    if not options.kernel_libraries:
        return kernels
    if options.batch_invariant:
        refuse_libraries(config, "cannot honour --batch-invariant")
    from minivllm.kernels.triton.backend import TritonKernels  # a CPU install has no Triton

    assert isinstance(kernels, TritonKernels)
    kernels.use_libraries(options.linear_backend, options.moe_backend, options.gdn_prefill_backend)
    return kernels


def log_libraries(model: nn.Module, config: VllmConfig) -> None:
    """Say how much each library takes, and warn of one that leaves everything to Triton."""
    for flag, library in config.device_config.kernel_libraries.items():
        taken, kind = _taken_by(flag, library, model)
        level = logging.INFO if any(taken) else logging.WARNING
        message = "%s %s takes %d of %d %s. hardware.md says which it can."
        logger.log(level, message, flag, library, sum(taken), len(taken), kind)


def _taken_by(flag: str, library: str, model: nn.Module) -> tuple[list[bool], str]:
    """For each layer of the kind that the flag is for, whether the library serves it."""
    from minivllm.kernels.triton import chunked_delta_rule

    is_for_experts = flag == "--moe-backend"
    if library == "fla":
        rules = (m for m in model.modules() if isinstance(m, DeltaRule) and m.is_held)
        return [m.spec.key_dim <= chunked_delta_rule.MAX_KEY_DIM for m in rules], "DeltaNet layers"
    if library == "torch" and is_for_experts:
        mixtures = (m for m in model.modules() if isinstance(m, SparseMLP))
        held = (m for m in mixtures if m.experts_down.matrix.out_features)
        return list(map(_takes_grouped_mm, held)), "layers of experts"
    layers = (m for m in model.modules() if isinstance(m, Linear) and m.matrix.out_features)
    quantized = [m for m in layers if m.matrix.scheme and bool(m.num_experts) == is_for_experts]
    if library == "humming":
        return [m.matrix.is_repacked for m in quantized], "quantized matrices"
    return list(map(_takes_scaled_mm, quantized)), "quantized matrices"


def _takes_grouped_mm(layer: SparseMLP) -> bool:
    from minivllm.kernels.triton.grouped_mm import serves

    up, down = layer.experts_gate_up, layer.experts_down
    return serves(up.projection(), down.projection(), layer.activation, down.num_experts)


def _takes_scaled_mm(layer: Linear) -> bool:
    return layer.matrix.scheme in cast("TritonKernels", layer.kernels).scaled_mm_schemes
