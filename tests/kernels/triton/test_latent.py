"""Latent attention's Triton kernels."""

import pytest
import torch

from tests.kernels.latent import PagedLatent, check_headwise_linear, latent_spec
from tests.kernels.paged import assert_close
from tests.kernels.triton.backend import DTYPES, triton_kernels

SPEC, LENGTHS, STEPS = latent_spec(2, 40, 6), [37, 3], [[33, 0], [3, 2], [1, 1]]
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("dtype", "backend", "options"),
    [
        (torch.float32, {}, {"scales_queries": True}),
        pytest.param(torch.bfloat16, {"batch_invariant": True}, {"block_size": 5}, marks=SLOW),
        pytest.param(torch.float16, {"num_sms": 1}, {"is_interleaved": False}, marks=SLOW),
    ],
    ids=str,
)
def test_attention(dtype, backend, options):
    paged = PagedLatent(triton_kernels(dtype, **backend), SPEC, LENGTHS, **options)
    assert_close(torch.cat(paged.run(STEPS, padding=1)), paged.exact(), dtype)


@SLOW
def test_an_fp8_cache():
    paged = PagedLatent(triton_kernels(torch.bfloat16, kv_cache_dtype="fp8"), SPEC, LENGTHS)
    error = (torch.cat(paged.run(STEPS)) - paged.exact()).abs()
    assert 0.005 < error.mean() < 0.05


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_headwise_linear(dtype):
    check_headwise_linear(triton_kernels(dtype), 3, 2, 33, 70)
