"""--cpu-offload-gb: keeps some matrices in pinned host memory. Linear fetches each on use."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

from minivllm.config.units import format_bytes
from minivllm.kernels.reference import Kernels
from minivllm.layers.linear import Embedding, Linear
from minivllm.layers.moe import ExpertStack, MoEGate
from minivllm.models.causal_lm import CausalLM
from minivllm.worker.gpu.cuda_device import CudaDevice

logger = logging.getLogger(__name__)

_RESIDENT = Embedding, MoEGate  # these never leave the GPU


def offloadable_bytes(model: CausalLM) -> int:
    layers = (m for m in model.modules() if isinstance(m, Linear) and not isinstance(m, _RESIDENT))
    return sum(layer.matrix.data.nbytes for layer in layers)


def build_offloaded(
    build: Callable[[], CausalLM], kernels: Kernels, gpu: CudaDevice, wanted_bytes: int
) -> tuple[CausalLM, int]:
    """Returns the model, and how many of its bytes are on the host. Those never touch the GPU.

    The smallest matrices are offloaded first, since each needs GPU memory while it is in use.
    Experts come before all others: the kernels read only the routed ones, from host memory.
    """
    kernels.matrix_device = "meta"  # the loop below allocates each matrix
    model = build()
    kernels.matrix_device = None

    moved = 0
    layers = [module for module in model.modules() if isinstance(module, Linear)]
    layers.sort(key=lambda layer: (not isinstance(layer, ExpertStack), layer.matrix.data.nbytes))
    for layer in layers:
        matrix = layer.matrix
        # A layer's matrix is empty if its sections hold the rows, or another stage does.
        if moved < wanted_bytes and matrix.out_features and not isinstance(layer, _RESIDENT):
            data = gpu.pinned(tuple(matrix.data.shape), matrix.data.dtype).zero_()
            layer.matrix = replace(matrix, data=data, is_offloaded=True, is_repacked=False)
            moved += layer.matrix.data.nbytes
        else:
            layer.allocate(matrix.scheme)
    logger.info("%s of the weights stay on the host.", format_bytes(moved))
    return model, moved
