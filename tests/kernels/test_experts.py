"""The C++ kernels for mixtures of experts."""

import pytest
import torch

from minivllm.kernels.cpu import CpuKernels
from minivllm.kernels.reference import Kernels
from minivllm.kernels.scheme import ROTATED
from tests.kernels.experts import (
    OTHER_ACTIVATIONS,
    Mixture,
    check_experts_elsewhere,
    check_routing,
    check_routing_options,
)
from tests.loading.quantized.matrices import BLOCK_SCHEMES, SCHEMES, name

# hidden, inner, experts, top_k, normalize
SHAPES = [(128, 64, 8, 2, True), (75, 51, 7, 3, False), (6, 1, 3, 3, True), (64, 24, 70, 8, False)]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def test_routing(module):
    check_routing(CpuKernels(module, torch.float32, 2))


@pytest.mark.parametrize("is_sigmoid", [False, True])
def test_routing_options(module, is_sigmoid):
    check_routing_options(CpuKernels(module, torch.float32, 2), is_sigmoid)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("activation", OTHER_ACTIVATIONS, ids=lambda each: each.kind)
def test_other_activations_with_biases(module, activation, dtype):
    Mixture(CpuKernels(module, dtype, 2), *SHAPES[1], activation=activation).check(1, 400)


def test_experts_of_other_ranks_are_skipped(module):
    check_experts_elsewhere(CpuKernels(module, torch.float32, 2), tokens=1100)


def test_routing_of_the_reference():
    check_routing(Kernels(torch.device("cpu"), torch.float32))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_against_the_reference(module, shape, dtype):
    Mixture(CpuKernels(module, dtype, 2), *shape).check(1, 9, 600)


@pytest.mark.parametrize("scheme", SCHEMES + BLOCK_SCHEMES, ids=name)
def test_quantized_experts(module, scheme):
    for kernels in (
        CpuKernels(module, torch.float32, 2),
        Kernels(torch.device("cpu"), torch.float32),
    ):
        Mixture(kernels, 200, 136, 5, 2, True, scheme).check(1, 40)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("shape", SHAPES[:2], ids=str)
def test_rounded_experts_give_what_dense_products_do(module, shape, quantization):
    kernels = CpuKernels(module, torch.float32, 2)
    mixture = Mixture(kernels, *shape, ROTATED[quantization])
    x, logits = mixture.inputs(40)
    routing = kernels.route(logits, mixture.spec)

    def own_part(x, matrix, ids):
        return kernels.linear(x, matrix).unflatten(1, (mixture.experts, -1))[range(len(x)), ids]

    (gate_up, down), expected = (each.matrix for each in mixture.projections), 0
    for ids, weights in zip(routing.ids.T, routing.weights.T, strict=True):
        inner = kernels.silu_and_mul(own_part(x, gate_up, ids))
        expected += own_part(inner, down, ids) * weights[:, None]
    torch.testing.assert_close(mixture(x, logits), expected)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_token_has_the_same_bits_in_any_batch_on_any_threads(module, dtype, quantization):
    scheme = ROTATED.get(quantization)
    one, three = (Mixture(CpuKernels(module, dtype, n), *SHAPES[1], scheme) for n in (1, 3))
    x, logits = one.inputs(800)
    x[400], logits[400] = torch.nan, torch.nan
    together = three(x, logits)
    assert together[400].isnan().all()
    for part in (slice(0, 1), slice(799, 800), slice(5, 12), slice(100, 130), slice(401, 800)):
        assert torch.equal(one(x[part], logits[part]), together[part])
