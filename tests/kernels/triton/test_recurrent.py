"""The Triton recurrent kernels, on the same cases as the C++ ones."""

import pytest
import torch

from tests.kernels import recurrent
from tests.kernels.recurrent import Sizes
from tests.kernels.triton.backend import DTYPES, triton_kernels

TINY = Sizes(1, 1, 12, 10, 4)  # the interpreter takes milliseconds for each head and token
MAMBA, CONV = (TINY._replace(kind=kind) for kind in ("mamba", "conv"))
SPLIT = Sizes(2, 4, 70, 19, 3)  # a head has two blocks of columns, and a token two of channels


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_against_the_reference(dtype):
    recurrent.check_against_the_reference(triton_kernels(dtype), TINY)


@pytest.mark.parametrize("sizes", [MAMBA, CONV], ids=str)
def test_the_other_layers_against_the_reference(sizes):
    recurrent.check_against_the_reference(triton_kernels(), sizes)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["delta", "mamba"])
@pytest.mark.parametrize("sizes", [SPLIT, Sizes(1, 1, 1, 1, 1), Sizes(1, 2, 5, 3, 16)], ids=str)
def test_awkward_sizes(sizes, kind):
    recurrent.check_against_the_reference(triton_kernels(), sizes._replace(kind=kind))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "sizes", [Sizes(16, 32, 128, 128, 4), Sizes(8, 64, 128, 64, 4, "mamba")], ids=str
)
def test_real_sizes_on_a_gpu(dtype, sizes):
    kernels = triton_kernels(dtype)
    recurrent.check_against_the_reference(kernels, sizes)
    recurrent.check_chunks(kernels, sizes, [1, 2, 300, 3, 1, 77])
    recurrent.check_drafts(kernels, sizes, 4)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [TINY, MAMBA], ids=str)
def test_slots_past_2_to_the_31_elements(sizes):
    """On a CPU, the pages between the slots are never touched."""
    kernels = triton_kernels(torch.float16)
    recurrent.check_against_the_reference(kernels, sizes, slot_bytes=2**31 + 64)


def test_chunks_change_no_bit():
    recurrent.check_chunks(triton_kernels(), TINY, [1, 2, 9, 3, 1])


def test_drafts_change_no_bit():
    recurrent.check_drafts(triton_kernels(), TINY, 2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["delta", "mamba", "conv"])
def test_chunks_and_drafts_change_no_bit_in_bfloat16(kind):
    kernels, sizes = triton_kernels(torch.bfloat16), Sizes(1, 2, 12, 10, 2, kind)
    recurrent.check_chunks(kernels, sizes, [2, 9, 1])
    recurrent.check_drafts(kernels, sizes, 3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gate(dtype):
    recurrent.check_gate(triton_kernels(dtype), 1100 if dtype == torch.float32 else 37)


@pytest.mark.parametrize("groups", [1, 3])
def test_grouped_norm(groups):
    recurrent.check_grouped_norm(triton_kernels(), groups, 37)
