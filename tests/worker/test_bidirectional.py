"""The mask of a bidirectional image, on each backend's own attention kernel."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from minivllm.kernels.cpu import CpuKernels, native_module
from minivllm.kernels.types import AttentionSpec
from minivllm.worker.inputs.bidirectional import BidirectionalImages
from tests.kernels.paged import Paged, assert_close


def kernels_of(backend):
    if backend == "cpu":
        return CpuKernels(native_module("auto"), torch.float32, 2)
    from tests.kernels.triton.backend import triton_kernels

    return triton_kernels()


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.full)])
@pytest.mark.parametrize(("done", "start", "end"), [(0, 14, 23), (38, 38, 43)])
def test_a_token_sees_from_its_window_to_the_end_of_its_image(backend, done, start, end):
    """The first image crosses the end of the window. The second is after blocks that were freed."""
    kernels, length = kernels_of(backend), end + 2
    spec = AttentionSpec(2, 1, 16, 0.3, window=20)
    paged = Paged(kernels, spec, [length, 3])
    paged.cos_sin[:, :8], paged.cos_sin[:, 8:] = 1, 0
    if done:
        paged.step([done, 0])
    transfer = SimpleNamespace(upload=lambda array: torch.from_numpy(array).to(kernels.device))
    images = BidirectionalImages(kernels, transfer)
    images.add(0, 3 + start - done, start, end)  # the other request has the first three rows
    hooked = {"paged_attention": images.attend, "rotate_and_cache": kernels.rotate_and_cache}
    paged.kernels = SimpleNamespace(device=kernels.device, **hooked)
    ours = paged.step([length - done, 3])[0]

    queries, keys = torch.arange(length)[:, None], torch.arange(length)
    is_in_image = (queries >= start) & (queries < end)
    mask = (keys > queries - 20) & torch.where(is_in_image, keys < end, keys <= queries)
    q, k, v = paged.qkv[0].transpose(0, 1).split([2, 1, 1])
    theirs = scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True)
    assert_close(ours, theirs.transpose(0, 1)[done:], torch.float32)
