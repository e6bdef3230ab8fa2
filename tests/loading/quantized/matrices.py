"""Random quantized matrices, with the weights that they stand for worked out apart."""

import torch

from minivllm.kernels.quantized import BLOCK_DTYPES, SCALE_DTYPES, QuantizedRows
from minivllm.kernels.scheme import TABLES, Scheme

SCHEMES = [
    Scheme("int4", 128),
    Scheme("int4", 32, is_ordered=True),
    Scheme("int4", 64),
    Scheme("int4"),
    Scheme("int8", 64, is_ordered=True),
    Scheme("int8"),
    Scheme("fp8", 128),
    Scheme("fp8"),
]
# Those of GGUF, MXFP4 and NVFP4. The short blocks are those of a shard.
BLOCK_SCHEMES = [
    Scheme("int4", 32, scales="float16"),
    Scheme("int5", 32, scales="float16", has_offsets=True),
    Scheme("int8", 32, scales="float16"),
    Scheme("nl4", 32, scales="float16"),
    Scheme("int4", 16, scales="int8", has_offsets=True, block=256),
    Scheme("int4", 32, scales="int8", has_offsets=True, block=256),
    Scheme("int5", 32, is_ordered=True, scales="int8", has_offsets=True, block=128),
    Scheme("int6", 16, scales="int8", block=256),
    Scheme("nl4", 32, scales="int8", block=32),
    Scheme("fp4", 32, scales="e8m0"),
    Scheme("fp4", 16, scales="e4m3"),
]


def name(scheme):
    return f"{scheme.code}-{scheme.group}-{scheme.scales}"


def random_rows(scheme, height, width):
    """The rows, and their weights in float64. Any code may occur."""
    generator = torch.Generator().manual_seed(0)

    def integers(low, high, shape):
        return torch.randint(low, high, shape, generator=generator)

    def header(index, dtype, size):
        """A value for each group or block, and that of each weight."""
        shape = (height, int(index[-1]) + 1)
        values = (torch.rand(shape, generator=generator) + 0.5) * size
        if dtype in (torch.int8, torch.float16):
            values *= integers(0, 2, shape) * 2 - 1
        if dtype == torch.float8_e4m3fn:  # down to its subnormal numbers
            values /= 2 ** integers(0, 14, shape)
        values = values.half().float().to(dtype)
        return values, values.double()[:, index]

    groups, blocks = (torch.arange(width) // (n or width) for n in (scheme.group, scheme.block))
    codes = integers(0, 1 << scheme.bits, (height, width)).to(torch.uint8)
    if scheme.code == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    weight = codes.view(torch.float8_e4m3fn if scheme.code == "fp8" else torch.int8).double()
    if scheme.code in TABLES:
        weight = torch.tensor(TABLES[scheme.code]).double()[codes.int()]
    parts, size = {}, 1 / float(weight.std() * width**0.5)
    if scheme.has_zero_points:
        low = -128 if scheme.bits == 8 else 0
        zeros = integers(low, low + (1 << scheme.bits), (height, int(groups[-1]) + 1))
        parts["zeros"] = zeros.int() * (not scheme.quantizes_inputs)
        weight -= parts["zeros"][:, groups]
    elif scheme.code in ("int4", "int5", "int6") and not scheme.has_offsets:
        weight -= 1 << scheme.bits - 1
    for key in ("scales", "offsets")[: 1 + scheme.has_offsets]:
        own_size = 80 if scheme.has_blocks else size
        parts[key], factor = header(groups, SCALE_DTYPES[scheme.scales], own_size)
        if scheme.has_blocks:
            parts[f"block_{key}"], block = header(blocks, BLOCK_DTYPES[scheme.scales], size / 80)
            factor *= block
        weight = weight * factor if key == "scales" else weight + factor
        size *= 8
    if scheme.is_ordered:
        parts["order"] = torch.randperm(width, generator=generator)
        weight[:, parts["order"]] = weight.clone()
    return QuantizedRows(scheme, codes, **parts), weight


def random_matrix(kernels, scheme, height, width):
    """The matrix, written in two pieces, and its weights in float64."""
    rows, weight = random_rows(scheme, height, width)
    matrix = kernels.new_matrix(height, width, scheme)
    for part in (slice(5, height), slice(0, 5)):
        kernels.write_quantized(matrix, part.start, rows[part])
    return matrix, weight


def error(ours, expected):
    """Of the worst row, relative to its size."""
    return float(((ours.cpu().double() - expected).norm(dim=1) / expected.norm(dim=1)).max())
