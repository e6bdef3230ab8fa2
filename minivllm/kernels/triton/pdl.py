"""Programmatic dependent launch (PDL, sm_90 and later): start a kernel while the previous ends.

A decode step is hundreds of kernels of a few microseconds, and the gaps between them add up. To use
PDL, launch with `launch_pdl=use_pdl(tensor)`. Every program must then call `pdl_wait` or
`pdl_trigger_and_wait` before it reads or writes memory.
"""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import cuda
from triton.language.target_info import cuda_capability_geq

_IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


def use_pdl(tensor: Tensor) -> bool:
    return tensor.is_cuda and _has_pdl(tensor.device.index)


@functools.cache
def _has_pdl(device: int) -> bool:
    return torch.cuda.get_device_capability(device) >= (9, 0)


@triton.jit
def pdl_trigger_and_wait() -> None:
    """For short kernels: let the next kernel launch at once, then wait for the previous one."""
    pdl_trigger()
    pdl_wait()


@triton.jit
def pdl_wait() -> None:
    if _IS_COMPILED and cuda_capability_geq(9):
        cuda.gdc_wait()


@triton.jit
def pdl_trigger() -> None:
    """Once all programs have called this or exited, the next kernel runs up to its `pdl_wait`."""
    if _IS_COMPILED and cuda_capability_geq(9):
        cuda.gdc_launch_dependents()
