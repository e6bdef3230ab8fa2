"""fp8 values as bytes, so that cards without FP8 instructions can keep an fp8 KV cache too."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

KV_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


def as_stored(cache: Tensor) -> tuple[Tensor, int]:
    """The cache as kernels take it, and their FP8 argument: the mantissa's bits, 0 if not fp8."""
    bits = _MANTISSA_BITS.get(cache.dtype, 0)
    return cache.view(torch.int8) if bits else cache, bits


@triton.jit
def encode(x: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Round to nearest even, and saturate."""
    if FP8:
        BIAS: tl.constexpr = 7 if FP8 == 3 else 15
        DROPPED: tl.constexpr = 23 - FP8
        # Adding this float leaves a count of the smallest fp8 steps in the lowest bits.
        ALIGN: tl.constexpr = 2.0 ** (DROPPED + 1 - BIAS)
        wide = x.to(tl.float32)
        size = tl.minimum(tl.abs(wide), 448.0 if FP8 == 3 else 57344.0)
        bits = size.to(tl.int32, bitcast=True)
        rounded = (bits + (bits >> DROPPED & 1) + ((1 << DROPPED - 1) - 1)) >> DROPPED
        subnormal = (size + ALIGN).to(tl.int32, bitcast=True) & 0xFF
        code = tl.where(size < 2.0 ** (1 - BIAS), subnormal, rounded - (127 - BIAS << FP8))
        code = tl.where(wide == wide, code, 0x7F)
        x = (code | wide.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.int8)
    return x


@triton.jit
def decode(x: tl.tensor, FP8: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Bytes become float16, which holds every fp8 value exactly."""
    if FP8 == 2:
        x = (x.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    elif FP8 == 3 and NATIVE:
        x = x.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif FP8 == 3:
        # Widening doubles the sign bit: clear the copy, then make up for the other exponent bias.
        x = (x.to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True) * 256.0
    return x
