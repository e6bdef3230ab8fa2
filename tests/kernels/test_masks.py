"""apply_masks on every backend, against bits that NumPy unpacks."""

import numpy as np
import pytest
import torch

from minivllm.kernels.cpu import CpuKernels
from minivllm.kernels.reference import Kernels


def check(kernels):
    rng = np.random.default_rng(0)
    for vocab_size, num_words in [(70, 3), (70, 1), (64, 3), (5000, 150)]:
        masks = rng.integers(-(2**31), 2**31, (3, num_words), np.int32)
        masks[1, ::2], masks[2, ::2] = 0, -1
        rows, logits = np.array([3, 0, 2], np.int32), torch.randn(5, vocab_size)
        bits = np.unpackbits(masks.view(np.uint8), axis=1, count=vocab_size, bitorder="little")
        expected = logits.numpy().copy()
        expected[rows] = np.where(bits, expected[rows], -np.inf)

        logits, *others = (torch.as_tensor(x).to(kernels.device) for x in (logits, rows, masks))
        kernels.apply_masks(logits, *others)
        np.testing.assert_array_equal(logits.cpu().numpy(), expected)


def test_reference():
    check(Kernels(torch.device("cpu"), torch.float32))


def test_cpu(module):
    check(CpuKernels(module, torch.float32, 2))


@pytest.mark.parametrize("where", ["anywhere", pytest.param("compiled", marks=pytest.mark.gpu)])
def test_triton(where):
    from tests.kernels.triton.backend import triton_kernels

    check(triton_kernels())
