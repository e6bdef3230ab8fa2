"""Sparse attention and hyper-connections, on every instruction set."""

import pytest
import torch

from minivllm.kernels.cpu import CpuKernels
from tests.kernels.qwen4 import (
    PagedSparse,
    check_hyper_connections,
    check_sparse_attention,
    sparse_spec,
)

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@DTYPES
def test_hyper_connections(module, dtype):
    check_hyper_connections(CpuKernels(module, dtype, 2))


@DTYPES
@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (sparse_spec(4, 9), {}),
        (sparse_spec(3, 5), {"block_size": 6}),
        (sparse_spec(2, 17), {"block_size": 32, "has_ties": True}),
    ],
    ids=["quads", "triples", "ties"],
)
def test_sparse_attention(module, dtype, spec, options):
    steps = [[30, 1], [25, 41], [3, 0], [1, 1], [1, 1]]
    check_sparse_attention(CpuKernels(module, dtype, 2), spec, [60, 44], steps, **options)


def test_no_step_block_size_or_thread_count_changes_a_bit(module):
    """The selection spans two segments of attention, and the scores take two waves."""

    def run(threads, steps, block_size):
        kernels, spec = CpuKernels(module, torch.bfloat16, threads), sparse_spec(4, 70, (1, 1), 8)
        return torch.cat(PagedSparse(kernels, spec, [3000], block_size).run(steps))

    assert torch.equal(run(2, [[281], [2715], [3], [1]], 12), run(1, [[3000]], 16))
