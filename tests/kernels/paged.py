"""Requests laid out on shuffled pages, with NaN wherever nothing is written."""

from dataclasses import dataclass

import torch

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import AttentionSpec, ForwardBatch, KVCache

# Attention sinks for 6 heads: from negligible to so large that exp() of it overflows.
SINKS = torch.tensor([-200.0, 0, 3, 6, 8, 200])
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def assert_close(actual, expected, dtype):
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(
        actual.cpu().double(), expected.cpu().double(), rtol=tolerance, atol=tolerance
    )


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def check_rotate_queries(kernels, head_dim, rotary_dim):
    """It matches the reference, and has the bits of the kernel that also writes the cache."""
    paged = Paged(kernels, AttentionSpec(7, 1, head_dim, 1.0), [11], rotary_dim=rotary_dim)
    q, k, v = paged.qkv[0].to(kernels.device).split([7, 1, 1], dim=1)
    positions = ints([7, 8, 9, 10, 3, 0, 1, 2, 3, 4, 5]).to(kernels.device)
    ours = kernels.rotate_queries(q, paged.cos_sin, positions)
    reference = Kernels(kernels.device, kernels.dtype)
    assert_close(ours, reference.rotate_queries(q, paged.cos_sin, positions), kernels.dtype)
    unmapped = torch.full_like(positions, -1)[None]
    batch = ForwardBatch(None, positions, None, None, None, None, unmapped, 0)
    assert torch.equal(ours, kernels.rotate_and_cache(q, k, v, paged.cos_sin, paged.cache, batch))


@dataclass
class Paged:
    """Sequences of random q, k and v, which are fed to a backend in any steps."""

    kernels: object
    spec: AttentionSpec
    lengths: list
    block_size: int = 16
    rotary_dim: int | None = None

    def __post_init__(self):
        spec, kernels = self.spec, self.kernels
        heads = spec.num_heads + 2 * spec.num_kv_heads
        self.qkv = [
            randn(length, heads, spec.head_dim, dtype=kernels.dtype, seed=i)
            for i, length in enumerate(self.lengths)
        ]
        angles = randn(max(self.lengths), (self.rotary_dim or spec.head_dim) // 2, seed=99)
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], 1).to(kernels.device)
        rows, width = len(self.lengths), -(-max(self.lengths) // self.block_size)
        order = torch.randperm(rows * width, generator=torch.Generator().manual_seed(1))
        self.tables = order.int().view(1, rows, width)
        shape = kernels.kv_block_shape(spec, self.block_size)
        self.cache = KVCache(kernels.new_kv_cache(2, rows * width, shape)[1], self.block_size, 0)
        self.cache.data.fill_(float("nan") if self.cache.data.is_floating_point() else 0x7F)
        self.done = [0] * rows

    def step(self, counts, padding=0):
        """Feed each sequence its next `counts[i]` tokens. Returns each one's attention output."""
        active = [i for i in reversed(range(len(counts))) if counts[i]]  # not in order of slots
        spans = {i: range(self.done[i], self.done[i] + counts[i]) for i in active}
        size, device = self.block_size, self.kernels.device
        places = [
            int(self.tables[0, i, p // size]) * size + p % size for i in active for p in spans[i]
        ]
        starts = [0, *torch.tensor([counts[i] for i in active]).cumsum(0).tolist()]
        tables = self.tables.clone()
        for i in active:  # blocks behind the window have been given back
            hidden = max(0, self.done[i] - (self.spec.window or 1 << 30) + 1) // size
            tables[0, i, :hidden] = -(1 << 20)
        batch = ForwardBatch(
            token_ids=ints([0] * (len(places) + padding)).to(device),
            positions=ints([p for i in active for p in spans[i]] + [0] * padding).to(device),
            query_start=ints(starts + starts[-1:] * padding).to(device),
            seq_lens=ints([spans[i].stop for i in active] + [0] * padding).to(device),
            slots=ints(active + [0] * padding).to(device),
            block_tables=tables.to(device),
            slot_mapping=ints([places + [-1] * padding]).to(device),
            max_query_len=max(counts),
        )
        qkv = torch.cat([self.qkv[i][spans[i].start : spans[i].stop] for i in active])
        qkv = torch.cat([qkv, qkv.new_full((padding, *qkv.shape[1:]), float("nan"))]).to(device)
        q, k, v = qkv.split([self.spec.num_heads, *[self.spec.num_kv_heads] * 2], dim=1)
        q = self.rotate_and_cache(q, k, v, batch)
        out = self.attend(q, batch).cpu()
        self.done = [done + count for done, count in zip(self.done, counts, strict=True)]
        pieces = {i: out[a:b] for i, a, b in zip(active, starts, starts[1:], strict=False)}
        return [pieces.get(i, out[:0]) for i in range(len(counts))]

    def rotate_and_cache(self, q, k, v, batch):
        return self.kernels.rotate_and_cache(q, k, v, self.cos_sin, self.cache, batch)

    def attend(self, q, batch):
        return self.kernels.paged_attention(q, self.cache, batch, self.spec)

    def run(self, steps, padding=0):
        results = [self.step(counts, padding) for counts in steps]
        return [torch.cat(pieces) for pieces in zip(*results, strict=True)]
