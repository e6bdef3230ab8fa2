"""One step of attention over a cache that the reference filled, so that only attention is slow."""

import torch

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import KVCache
from tests.kernels.paged import Paged, assert_close


class _Both(Kernels):
    """The reference, whose attention also runs `kernels` on the same inputs, and compares."""

    def __init__(self, kernels):
        super().__init__(torch.device("cpu"), kernels.dtype)
        self.kernels, self.is_checking = kernels, False

    def paged_attention(self, q, cache, batch, spec):
        if not self.is_checking:
            return q
        device, stored = self.kernels.device, cache.data.to(self.kernels.kv_dtype)
        rounded = KVCache(stored.to(self.dtype), cache.block_size, 0)
        expected = super().paged_attention(q, rounded, batch, spec)
        moved = {k: v.to(device) if torch.is_tensor(v) else v for k, v in vars(batch).items()}
        with_gaps = torch.cat([q, q], 1).to(device)[:, : q.shape[1]]
        cache = KVCache(stored.to(device), cache.block_size, 0)
        actual = self.kernels.paged_attention(with_gaps, cache, type(batch)(**moved), spec)
        real = int(batch.query_start[-1])
        assert_close(actual[:real], expected[:real], self.dtype)
        return expected


def assert_step_matches(kernels, spec, lengths, new, block_size, padding=0):
    """Each request has `lengths[i]` tokens, of which the step brings the last `new[i]`."""
    kernels.check_attention(spec, block_size)
    both = _Both(kernels)
    paged = Paged(both, spec, lengths, block_size)
    paged.step([length - count for length, count in zip(lengths, new, strict=True)])
    both.is_checking = True
    paged.step(new, padding)
