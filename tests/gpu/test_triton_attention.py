"""Rotary, cache write and attention against the reference, on shuffled pages padded with NaN."""

import pytest
import torch

from minivllm.kernels.types import AttentionSpec
from tests.gpu.triton_kernels import DTYPES, reference, triton_kernels
from tests.kernels.paged import Paged, assert_close

LENGTHS = [150, 40, 7]
# A prefill alone, prefills beside a decode, a few drafts, and a pure decode.
STEPS = [[80, 0, 0], [66, 37, 1], [3, 2, 5], [1, 1, 1]]
SPLIT, UNSPLIT = {"num_sms": 24}, {"num_sms": 1}


def check(kernels, spec, lengths=LENGTHS, steps=STEPS, padding=2, **layout):
    ours = Paged(kernels, spec, lengths, **layout).run(steps, padding)
    theirs = Paged(reference(kernels.dtype), spec, lengths, **layout).run(steps, padding)
    assert_close(torch.cat(ours), torch.cat(theirs), kernels.dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("card", [SPLIT, UNSPLIT], ids=["split", "unsplit"])
def test_mixed_batches(dtype, card):
    check(triton_kernels(dtype, **card), AttentionSpec(4, 1, 32, 0.3))
