"""Turns on the libraries that flags choose in place of Triton kernels, or refuses them."""

from __future__ import annotations

import logging

from torch import nn

from minivllm.config import VllmConfig
from minivllm.kernels.reference import Kernels
from minivllm.layers.linear import Linear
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


def log_repacked(model: nn.Module, config: VllmConfig) -> None:
    """Say how much Humming took, since the matrices that it cannot take stay on Triton."""
    layers = [m for m in model.modules() if isinstance(m, Linear) and m.matrix.out_features]
    for flag, library in config.device_config.kernel_libraries.items():
        if library == "humming":
            own = [m.matrix for m in layers if bool(m.num_experts) == (flag == "--moe-backend")]
            taken = sum(matrix.is_repacked for matrix in own)
            logger.log(
                logging.INFO if taken else logging.WARNING,
                "%s humming takes %d of %d quantized matrices. hardware.md says which it can.",
                *(flag, taken, sum(bool(matrix.scheme) for matrix in own)),
            )
