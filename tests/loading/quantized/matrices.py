"""Random quantized matrices, with the weights that they stand for worked out apart."""

import torch

from minivllm.kernels.quantized import QuantizedRows, pack
from minivllm.kernels.types import Scheme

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


def name(scheme):
    return f"{scheme.code}-{scheme.group}"


def random_matrix(kernels, scheme, height, width):
    """The matrix, written in two pieces, and its weights in float64. Any code may occur."""
    generator = torch.Generator().manual_seed(0)
    groups = torch.arange(width) // (scheme.group or width)
    shape = (height, int(groups[-1]) + 1)
    codes = torch.randint(1 << scheme.bits, (height, width), generator=generator, dtype=torch.uint8)
    low, high = {"int4": (0, 16), "int8": (-128, 128), "fp8": (0, 1)}[scheme.code]
    zeros = torch.randint(low, high, shape, generator=generator).int() * (
        not scheme.quantizes_inputs
    )
    if scheme.code == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    values = codes.view(torch.float8_e4m3fn if scheme.code == "fp8" else torch.int8).double()
    size = (6 if scheme.code == "int4" else 100) * width**0.5
    scales = ((torch.rand(shape, generator=generator) + 0.5) / size).half().float()
    weight = (values - zeros[:, groups]) * scales[:, groups]
    order = torch.randperm(width, generator=generator) if scheme.is_ordered else None
    if scheme.is_ordered:
        weight[:, order] = weight.clone()

    matrix = kernels.new_matrix(height, width, scheme)
    for part in (slice(5, height), slice(0, 5)):
        words = pack(codes[part], scheme.bits)
        rows = QuantizedRows(scheme, width, words, scales[part], zeros[part], order)
        kernels.write_quantized(matrix, part.start, rows)
    return matrix, weight


def error(ours, expected):
    """Of the worst row, relative to its size."""
    return float(((ours.cpu().double() - expected).norm(dim=1) / expected.norm(dim=1)).max())
