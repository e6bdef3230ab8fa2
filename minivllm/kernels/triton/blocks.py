"""Dequantizes the block schemes in registers: those of GGUF, MXFP4 and NVFP4.

Their groups are too small to scale each partial sum, so the weights are scaled, in the
activations' type. That is exact for fp4 codes, and rounds the others as a 16-bit checkpoint would.

Triton keeps a matmul's operand in registers only if nothing but loads and constants goes into it.
A `tl.arange` or a shift that depends on the step would send every weight through shared memory.
"""

from __future__ import annotations

import triton
import triton.language as tl

from minivllm.kernels.quantized_layout import byte_starts, layout
from minivllm.kernels.scheme import TABLES, Scheme
from minivllm.kernels.triton.fp8 import decode

_PARTS = ("high", "scales", "offsets", "blocks")


def part_starts(scheme: Scheme, height: int, width: int) -> tuple[int, ...]:
    """The kernels' `starts`: the first byte of each of _PARTS in a matrix's data."""
    starts = byte_starts(layout(scheme, height, width))
    return tuple(starts.get(name, 0) for name in _PARTS)


@triton.jit
def block_weights(
    data_ptr: tl.tensor, starts: tl.tuple, row: tl.tensor, height: tl.tensor,
    depth: tl.tensor, step: tl.tensor, K: tl.constexpr, DTYPE: tl.constexpr,
    SCHEME: tl.constexpr, HAS_FP8: tl.constexpr, HAS_PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The weights [rows, 32] from column K of a step, still to be multiplied by `row_scales`.

    A step's four calls load the same codes and scales, and the compiler merges the loads.
    """
    bytes_ptr = data_ptr.to(tl.pointer_type(tl.int8))
    weights = _values(bytes_ptr, starts[0], row, height, depth, step, K, DTYPE, SCHEME, HAS_PTX)
    blocks = row  # unused without blocks
    if SCHEME.scales == "int8":
        blocks = _words(bytes_ptr + starts[3], row, height, step, K, SCHEME.block)
    scales = _by_column(bytes_ptr + starts[1], blocks, row, height, step, K, SCHEME, HAS_FP8)
    if SCHEME.has_offsets:
        tl.static_assert(SCHEME.code == "int4" or SCHEME.code == "int5")
        if SCHEME.scales == "int8":
            blocks >>= 16
        offsets = _by_column(bytes_ptr + starts[2], blocks, row, height, step, K, SCHEME, HAS_FP8)
        # Codes count from the middle of their range, so a rounded scale biases no group.
        offsets += scales.to(tl.float32) * (1 << SCHEME.bits - 1)
        weights = tl.fma(weights, scales.to(DTYPE), offsets.to(DTYPE))
    else:
        weights *= scales.to(DTYPE)
    return weights


@triton.jit
def row_scales(
    data_ptr: tl.tensor, starts: tl.tuple, row: tl.tensor, SCHEME: tl.constexpr
) -> tl.tensor:
    """NVFP4's global scale multiplies a whole sum, which keeps its weights exact in 16 bits."""
    if SCHEME.scales == "e4m3":
        tl.static_assert(not SCHEME.block and not SCHEME.has_offsets)
        scales = tl.load(data_ptr + starts[3] // 4 + row).to(tl.float32, bitcast=True)
    else:
        scales = tl.full(row.shape, 1.0, tl.float32)
    return scales


# Scales and offsets


@triton.jit
def _by_column(
    part_ptr: tl.tensor, blocks: tl.tensor, row: tl.tensor, height: tl.tensor, step: tl.tensor,
    K: tl.constexpr, SCHEME: tl.constexpr, HAS_FP8: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The scales or the offsets from column K of a step, in a shape that broadcasts to them."""
    GROUP: tl.constexpr = SCHEME.group
    BITS: tl.constexpr = 16 if SCHEME.scales == "float16" else 8
    tl.static_assert(GROUP == 16 or GROUP == 32)
    words = _words(part_ptr, row, height, step, K, GROUP * 32 // BITS) >> K // GROUP * BITS % 32
    values = _decoded(words, blocks, SCHEME, HAS_FP8)[:, None]
    if GROUP == 16:
        second = _decoded(words >> BITS, blocks, SCHEME, HAS_FP8)[:, None]
        values = _side_by_side(values, second)
    return values


@triton.jit
def _decoded(
    bits: tl.tensor, blocks: tl.tensor, SCHEME: tl.constexpr, HAS_FP8: tl.constexpr
) -> tl.tensor:
    """A group's scale or offset. It and its block's float16 are in the low bits of int32s."""
    if SCHEME.scales == "float16":
        values = bits.to(tl.int16).to(tl.float16, bitcast=True)
    elif SCHEME.scales == "e8m0":
        values = ((bits & 0xFF) << 23).to(tl.float32, bitcast=True)
    elif SCHEME.scales == "e4m3":
        values = decode(bits.to(tl.int8), 3, HAS_FP8)
    else:
        values = bits.to(tl.int8).to(tl.float32) * blocks.to(tl.int16).to(tl.float16, bitcast=True)
    return values


@triton.jit
def _words(
    part_ptr: tl.tensor, row: tl.tensor, height: tl.tensor, step: tl.tensor,
    K: tl.constexpr, SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each row's word for column K of a step, in a part that has one for SIZE weights."""
    # This is (128 * step + K) // SIZE, in a form in which the compiler sees that two are equal.
    if SIZE == 0:
        index = 0
    elif SIZE <= 128:
        index = step * (128 // SIZE) + K // SIZE
    else:
        index = step // (SIZE // 128)
    return tl.load(part_ptr.to(tl.pointer_type(tl.int32)) + tl.cast(index, tl.int64) * height + row)


@triton.jit
def _side_by_side(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """[rows, 32] from its halves, each [rows, 16] or [rows, 1]."""
    both = tl.permute(tl.join(left, right), (0, 2, 1))
    return tl.reshape(tl.broadcast_to(both, (left.shape[0], 2, 16)), (left.shape[0], 32))


# Codes


@triton.jit
def _values(
    bytes_ptr: tl.tensor, high_start: tl.tensor, row: tl.tensor, height: tl.tensor,
    depth: tl.tensor, step: tl.tensor, K: tl.constexpr, DTYPE: tl.constexpr,
    SCHEME: tl.constexpr, HAS_PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The values of codes [rows, 32], unsigned ones centered on 0. They are exact in any DTYPE."""
    BITS: tl.constexpr = SCHEME.bits
    row, i = row.to(tl.int64)[:, None], tl.arange(0, 32)[None, :]
    if BITS == 8:
        values = tl.load(bytes_ptr + (row * tl.cdiv(depth, 128) + step) * 128 + K + i).to(DTYPE)
    else:
        place = tl.cast(step, tl.int64) * height + row
        low = tl.load(bytes_ptr.to(tl.pointer_type(tl.int16)) + place * 32 + i)
        high = low  # unused with 4 bits
        if BITS == 6:
            high = tl.load(bytes_ptr + high_start + place * 32 + i).to(tl.int16)
        elif BITS == 5:  # as with 6 bits, that of column 32j + i is to be bit 2j
            half = tl.load(bytes_ptr + high_start + place * 16 + tl.arange(0, 16)[None, :])
            high = _side_by_side(half.to(tl.int16), half.to(tl.int16) >> 1)
        if HAS_PTX and tl.float32 != DTYPE:
            values = tl.inline_asm_elementwise(
                two_values(SCHEME, K // 32, tl.bfloat16 == DTYPE), "=r,r,r",
                [low, high], DTYPE.value, is_pure=True, pack=2,
            )  # fmt: skip
        elif SCHEME.code == "fp4" or SCHEME.code == "nl4":
            code = (low >> K // 8 & 15).to(tl.int64)
            eight = tl.where(code < 8, _table_bytes(SCHEME, 0), _table_bytes(SCHEME, 8))
            values = (eight >> (code & 7) * 8).to(tl.int8).to(DTYPE)
            values *= 0.5 if SCHEME.code == "fp4" else 1.0
        else:
            code = low >> K // 8 & 15 | (high >> K // 16 & (1 << BITS - 4) - 1) << 4
            values = (code - (1 << BITS - 1)).to(DTYPE)
    return values


@triton.constexpr_function
def _table_bytes(scheme: Scheme, first: int) -> int:
    """Eight values of a table as the bytes of an int64. Those of fp4 are doubled."""
    factor = 2 if scheme.code == "fp4" else 1
    values = [int(value * factor) & 0xFF for value in TABLES[scheme.code][first : first + 8]]
    return int.from_bytes(values, "little", signed=True)


@triton.constexpr_function
def two_values(scheme: Scheme, nibble: int, is_bf16: bool) -> str:
    """PTX that converts a nibble of each half of $1, with its high bits in $2, to two floats."""
    mantissa, bias = (7, 127) if is_bf16 else (10, 15)

    def pattern(value: int) -> bytes:
        """An integer as a float. Triton lets this function call no library."""
        size, exponent = abs(value), abs(value).bit_length() - 1
        bits = size and (exponent + bias - 1 << mantissa) + (size << mantissa >> exponent)
        return (bits | (value < 0) << 15).to_bytes(2, "little")

    def word(data: bytes) -> str:
        return hex(int.from_bytes(data, "little"))

    def finish(factor: int, term: int) -> list[str]:
        return [
            f"mov.b32 a, {word(pattern(factor) * 2)}",
            f"mov.b32 b, {word(pattern(term) * 2)}",
            f"fma.rn.{'bf16x2' if is_bf16 else 'f16x2'} $0, t, a, b",
        ]

    # lop3's last operand is a truth table: 0xEA is (x & y) | z.
    if scheme.code == "fp4":
        # Exponent and mantissa move to the float's own, which leaves only the bias to correct.
        down = 13 - mantissa
        lines = [
            f"shl.b32 t, $1, {12 - 4 * nibble}",
            "and.b32 a, t, 0x80008000",
            f"shr.b32 t, t, {down}",
            f"lop3.b32 t, t, {hex(0x70007000 >> down)}, a, 0xEA",
            *finish(1 << bias - 1, 0),
        ]
    elif scheme.code in TABLES:
        # prmt picks four of eight bytes in registers, so it looks up the floats' low and then high
        # bytes in each half of the table. Two nibbles share all lines but the last.
        lines = [
            f"prmt.b32 s, $1, 0, {hex(0x20 + 0x11 * (nibble // 2))}",
            "shr.b32 t, s, 1",
            "lop3.b32 t, t, 0x4444, 0x3210, 0xEA",
            "and.b32 s, s, 0x7777",
        ]
        for byte, target in enumerate("ab"):
            table = bytes(pattern(int(value))[byte] for value in TABLES[scheme.code])
            words = [word(table[at : at + 4]) for at in range(0, 16, 4)]
            lines += [
                f"prmt.b32 {target}, {words[0]}, {words[1]}, s",
                f"prmt.b32 u, {words[2]}, {words[3]}, s",
                f"prmt.b32 {target}, {target}, u, t",
            ]
        lines.append(f"prmt.b32 $0, a, b, {hex(0x6240 + 0x1111 * (nibble % 2))}")
    else:
        # ORing a code into the low bits of the float `base` gives base + code.
        base = 128 if is_bf16 else 1024
        lines = [
            f"shr.b32 t, $1, {4 * nibble}",
            f"lop3.b32 t, t, 0x000F000F, {word(pattern(base) * 2)}, 0xEA",
        ]
        if scheme.bits > 4:
            shift, mask = 4 - 2 * nibble, ((1 << scheme.bits) - 16) * 0x10001
            lines += [
                f"{'shl' if shift > 0 else 'shr'}.b32 u, $2, {abs(shift)}",
                f"lop3.b32 t, u, {hex(mask)}, t, 0xEA",
            ]
        lines += finish(1, -base - (1 << scheme.bits - 1))
    return f"{{ .reg .b32 a, b, s, t, u; {'; '.join(lines)}; }}"
