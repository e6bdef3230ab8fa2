"""Norms, the gate and matrix products against the reference, on views with NaN in their gaps."""

import pytest
import torch

from minivllm.kernels.types import ACTIVATIONS, Matrix
from tests.kernels.paged import assert_close, randn
from tests.kernels.triton.backend import DEVICE, DTYPES, reference, triton_kernels

# isort: split
from minivllm.kernels.triton.thin_matmul import triton_thin_linear

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def with_gaps(x):
    whole = torch.full((len(x), *(n + 3 for n in x.shape[1:])), torch.nan, dtype=x.dtype)
    view = whole.to(DEVICE)[(slice(None), *(slice(n) for n in x.shape[1:]))]
    return view.copy_(x)


@pytest.mark.parametrize("shape", [(5, 96), (2, 2100), (7, 3, 80)], ids=str)
def test_rms_norm(dtype, shape):
    x, weight = randn(*shape, dtype=dtype), randn(shape[-1], dtype=dtype, seed=1)
    x[0] *= 1e-3  # where eps matters
    x[1] *= 300  # whose squares overflow float16
    ours = triton_kernels(dtype).rms_norm(with_gaps(x), weight.to(DEVICE), 1e-5)
    assert_close(ours, reference(dtype).rms_norm(x, weight, 1e-5), dtype)


def test_the_residual_stream(dtype):
    weight, ours, theirs = randn(200, dtype=dtype), None, None
    for layer in range(3):
        x = randn(9, 200, dtype=dtype, seed=layer + 1)
        out, ours = triton_kernels(dtype).add_rms_norm(with_gaps(x), ours, weight.to(DEVICE), 1e-6)
        expected, theirs = reference(dtype).add_rms_norm(x, theirs, weight, 1e-6)
        assert_close(out, expected, dtype)
        assert torch.equal(ours.cpu(), theirs)


def test_scale_residual(dtype):
    x, residual, scale = randn(3, 1100, dtype=dtype), randn(3, 1100, seed=1), torch.tensor([0.7])
    expected = reference(dtype).scale_residual(x, residual, scale)
    ours = triton_kernels(dtype).scale_residual(with_gaps(x), residual.to(DEVICE), scale.to(DEVICE))
    assert torch.equal(ours.cpu(), expected)


@pytest.mark.parametrize("shape", [(11, 224), (2, 2600)], ids=str)
def test_silu_and_mul(dtype, shape):
    x = randn(*shape, dtype=dtype) * 3
    x[0, :2] = torch.tensor([-200, 200])
    ours = triton_kernels(dtype).silu_and_mul(with_gaps(x))
    assert_close(ours, reference(dtype).silu_and_mul(x), dtype)


@pytest.mark.parametrize("replaces", [False, True])
def test_layer_norm(dtype, replaces):
    weights, ours, theirs = (randn(200), randn(200, seed=9)), None, None
    for layer in range(2):
        x, options = randn(3, 200, dtype=dtype, seed=layer + 1) + 2, (1e-5, replaces)
        on_device = (with_gaps(x), ours, *(weight.to(DEVICE) for weight in weights))
        out, ours = triton_kernels(dtype).add_layer_norm(*on_device, *options)
        expected, theirs = reference(dtype).add_layer_norm(x, theirs, *weights, *options)
        assert_close(out, expected, dtype)
        assert_close(ours, theirs, torch.float32)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_the_other_activations(dtype, kind):
    x = randn(2, 1100, dtype=dtype) * 3
    x[0, :2] = torch.tensor([-200, 200])
    for gated in (False, True):
        ours = triton_kernels(dtype).activate(with_gaps(x), kind, gated)
        assert_close(ours, reference(dtype).activate(x, kind, gated), dtype)


def test_the_cap_on_logits(dtype):
    logits = randn(2, 1100) * 40
    ours = with_gaps(logits)
    triton_kernels(dtype).soft_cap(ours, 30.0)
    torch.testing.assert_close(ours.cpu(), 30 * torch.tanh(logits / 30), rtol=0, atol=3e-5)


@pytest.mark.parametrize(("tokens", "width"), [(3, 150), (1100, 70)])
def test_the_invariant_matrix_product(dtype, tokens, width):
    depth = 100 if tokens < 64 else 20
    x, weight = randn(tokens, depth, dtype=dtype), randn(width, depth, dtype=dtype, seed=1) / 8
    bias, matrix = randn(width, dtype=dtype, seed=2), Matrix(weight.to(DEVICE), width, depth)
    ours = triton_kernels(dtype, batch_invariant=True).linear(with_gaps(x), matrix, bias.to(DEVICE))
    assert ours.dtype == dtype
    assert_close(ours, x.double() @ weight.double().T + bias, dtype)


@pytest.mark.parametrize(
    ("tokens", "width", "depth"), [(1, 40, 600), (32, 300, 200), (33, 40, 24)], ids=str
)
def test_the_thin_matmul(dtype, tokens, width, depth):
    if dtype == torch.float32:
        assert not triton_kernels(dtype).has_thin_matmul
        return
    x, weight = randn(tokens, depth, dtype=dtype), randn(width, depth, dtype=dtype, seed=1) / 8
    bias = randn(width, dtype=dtype, seed=2)
    out = torch.full((tokens, width), torch.nan, dtype=dtype, device=DEVICE)
    triton_thin_linear(out, with_gaps(x), weight.to(DEVICE), bias.to(DEVICE), 8)
    assert_close(out, x.double() @ weight.double().T + bias, dtype)


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_logits_are_never_rounded(dtype, batch_invariant):
    x, weight = randn(3, 72, dtype=dtype), randn(90, 72, dtype=dtype, seed=1)
    kernels = triton_kernels(dtype, batch_invariant=batch_invariant)
    ours = kernels.logits(x.to(DEVICE), Matrix(weight.to(DEVICE), 90, 72))
    assert_close(ours, x.double() @ weight.double().T, torch.float32)
    # The call that a card gets, as far as torch can check it without one.
    shaped = triton_kernels(dtype).logits(x.to("meta"), Matrix(weight.to("meta"), 90, 72))
    assert (shaped.shape, shaped.dtype) == (ours.shape, torch.float32)
