"""In batch-invariant mode a token's bits depend neither on its batch nor on how it was chunked."""

from dataclasses import replace

import pytest
import torch

from minivllm.kernels.types import AttentionSpec, Matrix
from tests.kernels.paged import Paged, assert_close, randn
from tests.kernels.triton.backend import DEVICE, reference, triton_kernels

# isort: split
from minivllm.kernels.triton import attention

SPEC = AttentionSpec(2, 1, 32, 0.3)
LENGTH, NEW = 215, 35  # the new tokens cross from the third segment into the fourth


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    monkeypatch.setattr(attention, "INVARIANT_SEGMENT", 64)


def last_tokens(kernels, spec, steps):
    """The first request's outputs, when its last tokens come in these steps."""
    paged, filler = (Paged(k, spec, [LENGTH, 9, 2]) for k in (kernels, reference(kernels.dtype)))
    filler.step([LENGTH - NEW, 0, 0])
    paged.cache.data.copy_(filler.cache.data)
    paged.done = filler.done
    return paged.run(steps)[0]


def schedules(dtype, spec, batch_invariant=True):
    """Whole and unsplit; then in pieces, among others, and split in several ways."""
    pieces = [[11, 0, 0], [1, 0, 0], [1, 7, 1], [21, 1, 0], [1, 1, 1]]
    for num_sms, steps in [(0, [[NEW, 0, 0]]), (3, pieces)]:
        kernels = triton_kernels(dtype, num_sms=num_sms, batch_invariant=batch_invariant)
        yield last_tokens(kernels, spec, steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "window"), [(torch.float32, None), (torch.float32, 100), (torch.bfloat16, None)]
)
def test_attention(dtype, window):
    spec = replace(SPEC, window=window)
    whole, in_pieces = schedules(dtype, spec)
    assert torch.equal(whole, in_pieces)
    assert_close(whole, last_tokens(reference(dtype), spec, [[NEW, 0, 0]]), dtype)


@pytest.mark.slow
def test_the_check_fails_when_segments_follow_the_batch():
    assert not torch.equal(*schedules(torch.float32, SPEC, batch_invariant=False))


def rowwise(kernels, x):
    """All that a model and the sampler compute from one row alone."""
    weight = randn(96, 96, dtype=kernels.dtype, seed=1).to(DEVICE)
    matrix = Matrix(weight, 96, 96)
    normed, stream = kernels.add_rms_norm(x, None, weight[0], 1e-5)
    normed, stream = kernels.add_rms_norm(normed, stream, weight[1], 1e-5)
    heads = kernels.rms_norm(x.view(-1, 3, 32), weight[2, :32], 1e-5).flatten(1)
    gated = kernels.silu_and_mul(kernels.linear(normed, matrix, weight[3]))
    logits = kernels.logits(heads, matrix)
    last = logits[-3:]
    logprobs = kernels.logprobs(last, torch.zeros(len(last), device=DEVICE).int(), 2)
    return torch.cat([y[-1].double().flatten() for y in (stream, gated, logits, *logprobs)])


def differing_batch_sizes(kernels, sizes):
    x = randn(max(sizes), 96, dtype=kernels.dtype).to(DEVICE)
    alone = rowwise(kernels, x[-1:])
    return [size for size in sizes if not torch.equal(rowwise(kernels, x[-size:]), alone)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_other_kernels(dtype):
    assert differing_batch_sizes(triton_kernels(dtype, batch_invariant=True), [2, 17, 67]) == []


@pytest.mark.full
def test_the_other_kernels_at_every_batch_size():
    assert differing_batch_sizes(triton_kernels(batch_invariant=True), range(2, 131)) == []


@pytest.mark.slow
def test_the_check_fails_when_a_sum_is_split_for_small_batches():
    kernels = triton_kernels(batch_invariant=True)
    whole = kernels.logits

    def split_like_cublas(x, matrix):
        if len(x) > 8:
            return whole(x, matrix)
        halves = zip(x.chunk(2, 1), matrix.data.chunk(2, 1), strict=True)
        return sum(whole(a, Matrix(b.contiguous(), 96, 48)) for a, b in halves)

    kernels.logits = split_like_cublas
    assert differing_batch_sizes(kernels, [2, 17]) == [17]
