"""Products with a checkpoint's own codes, on the C++ kernels and the reference."""

import pytest
import torch

from minivllm.kernels.cpu import CpuKernels
from minivllm.kernels.quantized import QuantizedRows
from minivllm.kernels.reference import Kernels
from tests.kernels.paged import randn
from tests.loading.quantized.matrices import SCHEMES, error, name, random_matrix

pytestmark = pytest.mark.parametrize("scheme", SCHEMES, ids=name)


@pytest.mark.parametrize("width", [21, 200, 384])
def test_the_reference_holds_the_weights_exactly(scheme, width):
    kernels = Kernels(torch.device("cpu"), torch.float32)
    matrix, weight = random_matrix(kernels, scheme, 11, width)
    assert torch.equal(kernels.dense(matrix), weight.float())


@pytest.mark.parametrize(("height", "width"), [(7, 21), (70, 200), (130, 3328)])
def test_products(module, scheme, height, width):
    for dtype, limit in [(torch.float32, 1e-4), (torch.float16, 1e-3), (torch.bfloat16, 6e-3)]:
        kernels = CpuKernels(module, dtype, 2)
        matrix, weight = random_matrix(kernels, scheme, height, width)
        x, bias = randn(23, width + 3, dtype=dtype)[:, :width], randn(height, dtype=dtype, seed=1)
        expected = x.double() @ weight.T
        assert error(kernels.linear(x, matrix, bias), expected + bias) < limit
        assert error(kernels.logits(x, matrix), expected) < 1e-4


def test_an_outlier_leaves_its_neighbours_their_precision(module, scheme):
    """Real models have inputs thousands of times the usual size. 8 bits would zero the rest."""
    kernels, x = CpuKernels(module, torch.float32, 1), randn(4, 256)
    matrix, weight = random_matrix(kernels, scheme, 64, 256)
    x[:, 7] = 2000
    miss = kernels.linear(x, matrix) - x.double() @ weight.T
    x[:, 7] = 0
    assert miss.norm() < 0.02 * (x.double() @ weight.T).norm()


def test_a_row_has_the_same_bits_in_any_batch(module, scheme):
    kernels, x = CpuKernels(module, torch.float32, 2), randn(200, 3328)
    matrix, _ = random_matrix(kernels, scheme, 70, 3328)
    x[1, 5], x[2, 9] = torch.nan, torch.inf
    together = kernels.linear(x, matrix)
    assert not together[1:3].isfinite().any()
    for count in (*range(1, 8), 13, 30):
        alone = CpuKernels(module, torch.float32, 1).linear(x[3 : 3 + count], matrix)
        assert torch.equal(alone, together[3 : 3 + count])


def test_rounding_while_loading(scheme):
    weight = randn(6, 200) * torch.logspace(-4, 1, 6)[:, None]
    order = torch.arange(200).roll(3) if scheme.is_ordered else None
    limit = {"int4": 0.14, "int8": 0.01, "fp8": 0.035}[scheme.code]
    assert 0 < error(QuantizedRows.quantize(weight, scheme, order).dequantize(), weight) < limit
    weight[0], weight[1, 8] = 0, torch.nan
    rounded = QuantizedRows.quantize(weight, scheme, order).dequantize()
    assert not rounded[0].any()
    assert rounded.isnan().any(1).tolist() == [False, True, False, False, False, False]
