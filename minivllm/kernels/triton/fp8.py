"""fp8 conversion on raw bytes, so that GPUs without FP8 instructions can use an fp8 KV cache."""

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
    """Return the cache (as int8 if fp8) and the kernels' FP8 argument: mantissa bits, or 0."""
    bits = _MANTISSA_BITS.get(cache.dtype, 0)
    return cache.view(torch.int8) if bits else cache, bits


@triton.jit
def encode(x: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Quantize to fp8 bytes, rounding to nearest even and saturating. A no-op if FP8 is 0."""
    if FP8:
        BIAS: tl.constexpr = 7 if FP8 == 3 else 15
        DROPPED: tl.constexpr = 23 - FP8
        # Adding ALIGN leaves the value's fp8 subnormal code in the sum's lowest bits.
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
    """Convert fp8 bytes to float16, which represents every fp8 value exactly."""
    if FP8 == 2:
        x = (x.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    elif FP8 == 3 and NATIVE:
        x = x.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif FP8 == 3:
        # Sign extension duplicates the sign bit: clear the copy, then correct the exponent bias.
        x = (x.to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True) * 256.0
    return x
