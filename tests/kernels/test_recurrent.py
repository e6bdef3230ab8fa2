"""The C++ recurrent kernels, on every instruction set that this machine can run."""

import pytest
import torch

from minivllm.kernels.cpu import CpuKernels
from minivllm.kernels.reference import Kernels
from tests.kernels import recurrent
from tests.kernels.recurrent import Recurrent, Sizes

ODD = Sizes(2, 6, 20, 70, 4)
MAMBA = Sizes(2, 6, 20, 70, 4, "mamba")
KINDS = [ODD, MAMBA, Sizes(1, 1, 20, 31, 3, "conv")]
WIDE = Sizes(2, 8, 128, 128, 4)  # the convolution has two tasks for each request


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def kernels(module, request):
    return CpuKernels(module, request.param, 2)


@pytest.mark.parametrize(
    "sizes",
    [*KINDS, WIDE, Sizes(1, 1, 1, 1, 1), Sizes(3, 3, 33, 7, 16), Sizes(1, 1, 1, 1, 1, "mamba")],
    ids=str,
)
def test_against_the_reference(kernels, sizes):
    recurrent.check_against_the_reference(kernels, sizes)


@pytest.mark.parametrize("sizes", KINDS, ids=str)
def test_chunks_change_no_bit(kernels, sizes):
    recurrent.check_chunks(kernels, sizes, [1, 1, 2, 17, 3, 1, 4, 40])


@pytest.mark.parametrize("max_drafts", [1, 4])
@pytest.mark.parametrize("sizes", KINDS, ids=str)
def test_drafts_change_no_bit(kernels, sizes, max_drafts):
    recurrent.check_drafts(kernels, sizes, max_drafts)


@pytest.mark.parametrize("sizes", KINDS, ids=str)
def test_the_reference_replays_drafts_too(sizes):
    recurrent.check_drafts(Kernels(torch.device("cpu"), torch.bfloat16), sizes, 3)


@pytest.mark.parametrize("sizes", [WIDE, MAMBA], ids=str)
def test_threads_change_no_bit(module, kernels, sizes):
    def run(threads):
        layer = Recurrent(CpuKernels(module, kernels.dtype, threads), sizes, [12, 3])
        return layer.run([[11, 2], [1, 1]])

    assert torch.equal(run(1), run(5))


@pytest.mark.parametrize("size", [1, 37, 1100])
def test_gate(kernels, size):
    recurrent.check_gate(kernels, size)


@pytest.mark.parametrize("groups", [1, 3])
def test_grouped_norm(kernels, groups):
    recurrent.check_grouped_norm(kernels, groups, 37)
