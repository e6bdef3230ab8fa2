"""The C++ recurrent kernels, on every instruction set that this machine can run."""

import pytest
import torch

from minivllm.kernels.cpu import CpuKernels
from minivllm.kernels.reference import Kernels
from tests.kernels import recurrent
from tests.kernels.recurrent import Recurrent, Sizes

ODD = Sizes(2, 6, 20, 70, 4)
WIDE = Sizes(2, 8, 128, 128, 4)  # the convolution has two tasks for each request


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def kernels(module, request):
    return CpuKernels(module, request.param, 2)


@pytest.mark.parametrize(
    "sizes", [ODD, WIDE, Sizes(1, 1, 1, 1, 1), Sizes(3, 3, 33, 7, 16)], ids=str
)
def test_against_the_reference(kernels, sizes):
    recurrent.check_against_the_reference(kernels, sizes)


def test_chunks_change_no_bit(kernels):
    recurrent.check_chunks(kernels, ODD, [1, 1, 2, 17, 3, 1, 4, 40])


@pytest.mark.parametrize("max_drafts", [1, 4])
def test_drafts_change_no_bit(kernels, max_drafts):
    recurrent.check_drafts(kernels, ODD, max_drafts)


def test_the_reference_replays_drafts_too():
    recurrent.check_drafts(Kernels(torch.device("cpu"), torch.bfloat16), ODD, 3)


def test_threads_change_no_bit(module, kernels):
    def run(threads):
        layer = Recurrent(CpuKernels(module, kernels.dtype, threads), WIDE, [12, 3])
        return layer.run([[11, 2], [1, 1]])

    assert torch.equal(run(1), run(5))


@pytest.mark.parametrize("size", [1, 37, 1100])
def test_gate(kernels, size):
    recurrent.check_gate(kernels, size)
