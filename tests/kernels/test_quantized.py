"""Products with a checkpoint's own codes, on the C++ kernels and the reference."""

import pytest
import torch

from minivllm.kernels.cpu import CpuKernels
from minivllm.kernels.quantized import QuantizedRows
from minivllm.kernels.reference import Kernels
from minivllm.kernels.scheme import Scheme
from tests.kernels.paged import ints, randn
from tests.loading.quantized.matrices import (
    BLOCK_SCHEMES,
    SCHEMES,
    error,
    name,
    random_matrix,
    random_rows,
)

W8A8 = Scheme("int8", quantizes_inputs=True)
pytestmark = pytest.mark.parametrize("scheme", [*SCHEMES, W8A8, *BLOCK_SCHEMES], ids=name)


def read_back(kernels, matrix):
    return kernels.embedding(ints(range(matrix.out_features)), matrix)


@pytest.mark.parametrize("width", [21, 200, 384, 544])
def test_the_weights_are_held_exactly(module, scheme, width):
    reference = Kernels(torch.device("cpu"), torch.float32)
    matrix, weight = random_matrix(reference, scheme, 70, width)
    assert torch.equal(reference.dense(matrix), weight.float())
    assert torch.equal(read_back(reference, matrix), weight.float())
    kernels = CpuKernels(module, torch.float32, 2)
    held = read_back(kernels, random_matrix(kernels, scheme, 70, width)[0])
    assert error(held, weight) < (0.015 if scheme.code == "fp8" else 1e-6)


@pytest.mark.parametrize("width", [192, 384])
def test_a_narrow_shard_is_not_padded_to_a_whole_block(module, scheme, width):
    matrix = CpuKernels(module, torch.float32, 1).new_matrix(1024, width, scheme)
    padded = width + -width % (128 if scheme.group == 128 and scheme.bits == 4 else 64)
    assert 8 * matrix.data.nbytes / (1024 * padded) < scheme.bits_per_weight + 0.6


@pytest.mark.parametrize("columns", [range(0, 96), range(96, 300), range(256, 544)], ids=str)
def test_a_shard_has_the_weights_of_its_columns(scheme, columns):
    if not scheme.is_ordered:
        rows, weight = random_rows(scheme, 6, 544)
        assert torch.equal(rows.shard(columns).dequantize(), weight[:, columns].float())


@pytest.mark.parametrize(("height", "width"), [(7, 21), (70, 200), (130, 3328)])
def test_products(module, scheme, height, width):
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        kernels = CpuKernels(module, dtype, 2)
        matrix, weight = random_matrix(kernels, scheme, height, width)
        x, bias = randn(23, width + 3, dtype=dtype)[:, :width], randn(height, dtype=dtype, seed=1)
        expected = x.double() @ weight.T
        # Inputs are rounded to 8 bits, and so are the weights of FP8.
        limit = (0.014 if scheme.code == "fp8" else 0.01) * expected.norm()
        assert (kernels.linear(x, matrix, bias) - expected - bias).norm() < limit
        assert (kernels.logits(x, matrix) - expected).norm() < limit


@pytest.mark.parametrize("rows", [1, 5, 23])
def test_inputs_that_need_no_rounding_give_exact_products(module, scheme, rows):
    """Every run holds 127 and -127, and no pair adds up to more. The sums are as large as any."""
    if scheme.code == "fp8" or scheme.is_ordered:
        pytest.skip("The kernels do not quantize the input as it stands.")
    kernels = CpuKernels(module, torch.float32, 2)
    quantized, _ = random_rows(scheme, 70, 512)
    extreme = {"fp4": (7, 15), "int8": (127, 128)}.get(scheme.code, (0, (1 << scheme.bits) - 1))
    quantized.codes[0], quantized.codes[1] = torch.tensor(extreme).repeat(256), extreme[0]
    quantized.codes[2] = extreme[1]
    kernels.write_quantized(matrix := kernels.new_matrix(70, 512, scheme), 0, quantized)
    x = (randn(rows, 512) * 20).round().clamp(-63, 63)
    x[:, ::16], x[:, 1::16] = 127, -127
    x[0] = torch.tensor([127.0, -127.0]).repeat(256)
    assert error(kernels.logits(x, matrix), x.double() @ quantized.dequantize().double().T) < 1e-5
    x[0] = 127  # where pairs may not be this large, the kernel halves them
    assert error(kernels.logits(x, matrix), x.double() @ quantized.dequantize().double().T) < 0.01


def test_an_outlier_costs_only_its_own_run_its_precision(module, scheme):
    """Real models have inputs thousands of times the usual size. Some schemes have runs of 256."""
    kernels, x = CpuKernels(module, torch.float32, 1), randn(4, 1024)
    matrix, _ = random_matrix(kernels, scheme, 64, 1024)
    weight = read_back(kernels, matrix).double()
    x[:, 7] = 2000
    miss = kernels.linear(x, matrix) - x.double() @ weight.T
    x[:, 7] = 0
    assert (
        miss.norm()
        < (0.6 if scheme.scales == "int8" or scheme == W8A8 else 0.35)
        * (x.double() @ weight.T).norm()
    )


def test_a_row_has_the_same_bits_in_any_batch(module, scheme):
    kernels, x = CpuKernels(module, torch.float32, 2), randn(200, 3328)
    matrix, _ = random_matrix(kernels, scheme, 70, 3328)
    x[1, 5], x[2, 9] = torch.nan, torch.inf
    together = kernels.linear(x, matrix)
    assert not together[1:3].isfinite().any()
    for count in (*range(1, 10), 13, 30):
        alone = CpuKernels(module, torch.float32, 1).linear(x[3 : 3 + count], matrix)
        assert torch.equal(alone, together[3 : 3 + count])


def test_rounding_while_loading(scheme):
    weight = randn(6, 200) * torch.logspace(-2, 1, 6)[:, None]
    order = torch.arange(200).roll(3) if scheme.is_ordered else None
    limit = {"int5": 0.06, "int6": 0.03, "int8": 0.01, "fp8": 0.035}.get(scheme.code, 0.14)
    assert 0 < error(QuantizedRows.quantize(weight, scheme, order).dequantize(), weight) < limit
    weight[0], weight[1, 8] = 0, torch.nan
    rounded = QuantizedRows.quantize(weight, scheme, order).dequantize()
    assert not rounded[0].any()
    assert rounded.isnan().any(1).tolist() == [False, True, False, False, False, False]
