"""Reads the blocks of a GGUF tensor type into QuantizedRows, with every weight's exact value.

A row is a sequence of blocks of 32 to 256 weights. The types without a reader here, of 3 bits and
fewer on a codebook, are dequantized by the gguf package and held in 8 bits.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import gguf
import torch
from gguf import GGMLQuantizationType as TensorType
from torch import Tensor

from minivllm.kernels.quantized import BLOCK_DTYPES, SCALE_DTYPES, QuantizedRows
from minivllm.kernels.scheme import FALLBACK, Scheme

# A reader takes blocks, uint8 [n, blocks, bytes], and gives the bytes of QuantizedRows' parts.
Parts = dict[str, Tensor]

PLAIN_TYPES = {
    TensorType.F32: torch.float32,
    TensorType.F16: torch.float16,
    TensorType.BF16: torch.bfloat16,
    TensorType.F64: torch.float64,
    TensorType.I8: torch.int8,
    TensorType.I16: torch.int16,
    TensorType.I32: torch.int32,
    TensorType.I64: torch.int64,
}


def scheme_of(kind: TensorType) -> Scheme | None:
    if kind in PLAIN_TYPES:
        return None
    return _READERS[kind][0] if kind in _READERS else FALLBACK


def read_blocks(data: Tensor, kind: TensorType) -> QuantizedRows | Tensor:
    """Rows from their bytes, uint8 [n, bytes of a row]. Floats are still to be quantized."""
    if kind in PLAIN_TYPES:
        return data.contiguous().view(PLAIN_TYPES[kind])
    if kind not in _READERS:
        return torch.from_numpy(gguf.dequantize(data.contiguous().numpy(), kind))
    scheme, read = _READERS[kind]
    parts = read(data.unflatten(1, (-1, gguf.GGML_QUANT_SIZES[kind][1])))
    for name, part in parts.items():
        dtypes = BLOCK_DTYPES if name.startswith("block") else SCALE_DTYPES
        part = part.flatten(1).clone(memory_format=torch.contiguous_format)
        parts[name] = part if name == "codes" else part.view(dtypes[scheme.scales])
    return QuantizedRows(scheme, **parts)


def _planes(packed: Tensor, bits: int, width: int) -> Tensor:
    """Unpack fields of `bits`. Each `width` bytes hold their lowest fields first, then the next."""
    runs = packed.unflatten(-1, (-1, width))
    fields = runs.new_empty(*runs.shape[:-1], 8 // bits, width)
    for index, field in enumerate(fields.unbind(-2)):
        torch.bitwise_right_shift(runs, index * bits, out=field)
    return fields.bitwise_and_((1 << bits) - 1).flatten(-3)


def _with_high(low: Tensor, high: Tensor, shift: int = 4) -> Tensor:
    return low.add_(high, alpha=1 << shift)


def _legacy(blocks: Tensor, bits: int, has_offsets: bool = False) -> Parts:
    """Q4_0 to Q5_1, and IQ4_NL."""
    scale, offset, high, low = blocks.split([2, 2 * has_offsets, 4 * (bits - 4), 16], -1)
    codes = _planes(low, 4, 16)
    codes = _with_high(codes, _planes(high, 1, 1)) if bits == 5 else codes
    return {"codes": codes, "scales": scale} | ({"offsets": offset} if has_offsets else {})


def _q8_0(blocks: Tensor) -> Parts:
    return {"codes": blocks[..., 2:], "scales": blocks[..., :2]}


def _q2_k(blocks: Tensor) -> Parts:
    both, codes, scale, minimum = blocks.split([16, 64, 2, 2], -1)
    return _with_minimums(_planes(codes, 2, 32), both & 15, both >> 4, scale, minimum)


def _q3_k(blocks: Tensor) -> Parts:
    high, low, low_scales, high_scales, scale = blocks.split([32, 64, 8, 4, 2], -1)
    codes = _with_high(_planes(low, 2, 32), _planes(high, 1, 32), 2) + 4  # centered on 8
    scales = _with_high(_planes(low_scales, 4, 8), _planes(high_scales, 2, 4)) - 32
    return {"codes": codes, "scales": scales, "block_scales": scale}


def _q4_k(blocks: Tensor, bits: int = 4) -> Parts:
    """Also Q5_K. Twelve bytes hold eight scales and eight minimums of 6 bits."""
    scale, minimum, a, b, c, high, low = blocks.split([2, 2, 4, 4, 4, 32 * (bits - 4), 128], -1)
    codes = _planes(low, 4, 32)
    codes = _with_high(codes, _planes(high, 1, 32)) if bits == 5 else codes
    scales = torch.cat([a & 63, _with_high(c & 15, a >> 6)], -1)
    minimums = torch.cat([b & 63, _with_high(c >> 4, b >> 6)], -1)
    return _with_minimums(codes, scales, minimums, scale, minimum)


def _with_minimums(
    codes: Tensor, scales: Tensor, minimums: Tensor, scale: Tensor, minimum: Tensor
) -> Parts:
    """A K-quant subtracts its minimums. Negating a uint8 gives the bits of the negated int8."""
    groups = {"codes": codes, "scales": scales, "offsets": -minimums}
    return groups | {"block_scales": scale, "block_offsets": minimum}


def _q6_k(blocks: Tensor) -> Parts:
    low, high, scales, scale = blocks.split([128, 64, 16, 2], -1)
    codes = _with_high(_planes(low, 4, 64), _planes(high, 2, 32))
    return {"codes": codes, "scales": scales, "block_scales": scale}


def _iq4_xs(blocks: Tensor) -> Parts:
    scale, high_scales, low_scales, codes = blocks.split([2, 2, 4, 128], -1)
    scales = _with_high(_planes(low_scales, 4, 1), _planes(high_scales, 2, 1)) - 32
    return {"codes": _planes(codes, 4, 16), "scales": scales, "block_scales": scale}


def _mxfp4(blocks: Tensor) -> Parts:
    return {"codes": _planes(blocks[..., 1:], 4, 16), "scales": blocks[..., :1]}


def _nvfp4(blocks: Tensor) -> Parts:
    """The whole tensor's scale is a tensor of its own, which its reader multiplies in."""
    ones = torch.ones(len(blocks), 1).view(torch.uint8)
    return {
        "codes": _planes(blocks[..., 4:], 4, 8),
        "scales": blocks[..., :4],
        "block_scales": ones,
    }


_small = partial(Scheme, group=32, scales="float16")
_large = partial(Scheme, scales="int8", block=256)
_READERS: dict[TensorType, tuple[Scheme, Callable[[Tensor], Parts]]] = {
    TensorType.Q4_0: (_small("int4"), partial(_legacy, bits=4)),
    TensorType.Q4_1: (_small("int4", has_offsets=True), partial(_legacy, bits=4, has_offsets=True)),
    TensorType.Q5_0: (_small("int5"), partial(_legacy, bits=5)),
    TensorType.Q5_1: (_small("int5", has_offsets=True), partial(_legacy, bits=5, has_offsets=True)),
    TensorType.Q8_0: (_small("int8"), _q8_0),
    TensorType.IQ4_NL: (_small("nl4"), partial(_legacy, bits=4)),
    TensorType.Q2_K: (_large("int4", 16, has_offsets=True), _q2_k),
    TensorType.Q3_K: (_large("int4", 16), _q3_k),
    TensorType.Q4_K: (_large("int4", 32, has_offsets=True), _q4_k),
    TensorType.Q5_K: (_large("int5", 32, has_offsets=True), partial(_q4_k, bits=5)),
    TensorType.Q6_K: (_large("int6", 16), _q6_k),
    TensorType.IQ4_XS: (_large("nl4", 32), _iq4_xs),
    TensorType.MXFP4: (Scheme("fp4", 32, scales="e8m0"), _mxfp4),
    TensorType.NVFP4: (Scheme("fp4", 16, scales="e4m3"), _nvfp4),
}
