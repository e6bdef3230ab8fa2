"""Keeps some of a model's matrices in pinned host memory, and fetches each when it is used."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from minivllm.config.units import format_bytes
from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import Matrix
from minivllm.layers.linear import Embedding, Linear
from minivllm.layers.moe import ExpertStack, Router
from minivllm.models.causal_lm import CausalLM
from minivllm.worker.gpu.cuda_device import CudaDevice

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class HostMatrix(Matrix):
    """Its data is in pinned host memory."""


def build_offloaded(
    build: Callable[[], CausalLM], kernels: Kernels, gpu: CudaDevice, wanted_bytes: int
) -> tuple[CausalLM, int]:
    """The model, and how many bytes of it are on the host. They never were on the device.

    The smallest matrices go first, since a fetched one needs room on the device. Experts go before
    them all: the kernels read those in place, and only the ones that a step uses.
    """

    def fetching_linear(x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if isinstance(matrix, HostMatrix):  # a graph records this copy like any other work
            data = matrix.data.to(x.device, non_blocking=True, copy=True)
            matrix = replace(matrix, data=data)
        return linear(x, matrix, bias)

    placeholders = Kernels(torch.device("meta"), kernels.dtype)
    kernels.new_matrix = placeholders.new_matrix  # type: ignore[method-assign]
    model = build()
    del kernels.new_matrix
    linear, kernels.linear = kernels.linear, fetching_linear  # type: ignore[method-assign]

    moved = 0
    layers = [module for module in model.modules() if isinstance(module, Linear)]
    layers.sort(key=lambda layer: (not isinstance(layer, ExpertStack), layer.matrix.data.nbytes))
    for layer in layers:
        matrix = layer.matrix
        if moved < wanted_bytes and not isinstance(layer, Embedding | Router):
            data = gpu.pinned(tuple(matrix.data.shape), matrix.data.dtype).zero_()
            layer.matrix = replace(HostMatrix(**vars(matrix)), data=data)
            moved += layer.matrix.data.nbytes
        else:
            layer.allocate(matrix.scheme)
    logger.info("%s of the weights stay on the host.", format_bytes(moved))
    return model, moved
