"""Turns on the libraries that flags choose in place of Triton kernels, or refuses them."""

from __future__ import annotations

import logging

from torch import nn

from minivllm.config import VllmConfig
from minivllm.kernels.reference import Kernels
from minivllm.layers.delta_net import DeltaRule
from minivllm.layers.linear import Linear
from minivllm.layers.moe import SparseMLP
from minivllm.protocol.errors import ConfigError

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
    from minivllm.kernels.triton import chunked_delta_rule, grouped_mm

    if library == "fla":
        rules = (m for m in model.modules() if isinstance(m, DeltaRule) and m.is_held)
        return [m.spec.key_dim <= chunked_delta_rule.MAX_KEY_DIM for m in rules], "DeltaNet layers"
    layers = [
        m
        for m in model.modules()
        if isinstance(m, Linear) and m.matrix.out_features
        if bool(m.num_experts) == (flag == "--moe-backend")
    ]
    if library == "humming":
        return [m.matrix.is_repacked for m in layers if m.matrix.scheme], "quantized matrices"
    if flag == "--moe-backend":
        mixtures = [
            (m.experts_gate_up.projection(), m.experts_down.projection(), m.activation)
            for m in model.modules()
            if isinstance(m, SparseMLP) and m.experts_down in layers
        ]
        count = layers[0].num_experts if layers else 0
        return [grouped_mm.serves(*each, count) for each in mixtures], "layers of experts"
    schemes = getattr(layers[0].kernels, "scaled_mm_schemes", ())
    return [m.matrix.scheme in schemes for m in layers if m.matrix.scheme], "quantized matrices"
