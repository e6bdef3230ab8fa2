"""Latent attention's kernels, in the reference and on every instruction set."""

import math
from unittest import mock

import psutil
import pytest
import torch

from minivllm.kernels.cpu import CpuKernels, native_module
from minivllm.kernels.reference import Kernels
from tests.kernels.latent import PagedLatent, check_headwise_linear, latent_spec
from tests.kernels.paged import assert_close

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
LENGTHS, STEPS = [290, 21], [[255, 1], [31, 16], [3, 3], [1, 1]]
CASES = [
    (latent_spec(5, 70, 6), {"scales_queries": True}),
    (latent_spec(2, 64, 32), {"is_interleaved": False, "block_size": 32}),
    (latent_spec(3, 42, 10), {"block_size": 5}),
]


def check(kernels):
    for spec, options in CASES:
        paged = PagedLatent(kernels, spec, LENGTHS, **options)
        assert_close(torch.cat(paged.run(STEPS, padding=2)), paged.exact(), kernels.dtype)


def test_the_reference_is_exact():
    check(Kernels(torch.device("cpu"), torch.float32))


@DTYPES
def test_attention(module, dtype):
    check(CpuKernels(module, dtype, 2))


@DTYPES
def test_no_step_block_size_or_thread_count_changes_a_bit(module, dtype):
    def run(threads, steps, block_size):
        kernels = CpuKernels(module, dtype, threads)
        return torch.cat(PagedLatent(kernels, CASES[0][0], LENGTHS, block_size).run(steps))

    whole = run(1, [LENGTHS], 16)
    assert torch.equal(run(2, STEPS, 16), whole)
    assert torch.equal(run(2, STEPS, 7), whole)


@pytest.mark.slow
def test_a_long_prefill_on_many_threads_takes_little_scratch_memory():
    """With one KV head there are few tasks, so all are split, and each part keeps wide results."""
    outputs = []
    for threads in 1, 8:
        kernels = CpuKernels(native_module("auto"), torch.bfloat16, threads)
        paged = PagedLatent(kernels, latent_spec(20, 512, 64), [4096])
        with mock.patch.object(kernels, "paged_attention", lambda q, *_: q[:, :0]):
            for _ in range(15):
                paged.step([256])
        before = psutil.Process().memory_info().rss
        outputs += paged.step([256])
        assert psutil.Process().memory_info().rss - before < 110 << 20  # all parts take 165 MiB
    assert torch.equal(*outputs)


def test_a_token_takes_one_vector_of_the_cache(module):
    for kernels in CpuKernels(module, torch.bfloat16, 1), Kernels(torch.device("cpu"), torch.half):
        assert math.prod(kernels.kv_block_shape(latent_spec(128, 512, 64), 16)) == 16 * 576


@DTYPES
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (7, 5, 33, 70), (230, 6, 20, 64)], ids=str)
def test_headwise_linear(module, dtype, sizes):
    check_headwise_linear(CpuKernels(module, dtype, 2), *sizes)
