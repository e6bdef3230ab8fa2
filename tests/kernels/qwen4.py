"""Checks of sparse attention's and hyper-connections' kernels against the reference."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import AttentionSpec, IndexCache, IndexSpec
from tests.kernels.paged import Paged, assert_close, randn


def sparse_spec(group_size, num_selected, heads=(4, 2), head_dim=22, index_heads=5, index_dim=18):
    index = IndexSpec(index_heads, index_dim, group_size, num_selected)
    return AttentionSpec(*heads, head_dim, 0.3, index=index)


@dataclass
class PagedSparse(Paged):
    """`selections` gets each step's groups. With `given`, attention takes those in their place."""

    given: list | None = None
    has_ties: bool = False

    def __post_init__(self):
        self.rotary_dim = 6
        super().__post_init__()
        index, kernels, self.selections = self.spec.index, self.kernels, []
        shape = len(self.lengths), max(self.lengths), index.num_heads + 1, index.dim
        self.index_qk = randn(*shape, dtype=kernels.dtype, seed=5).to(kernels.device)
        if self.has_ties:  # one head, which gives half of the groups a score of 0
            self.index_qk[:, :, 1:-1] = 0
        self.weight = (1 + randn(index.dim, seed=6) / 5).to(kernels.device)
        keys = self.index_qk.new_full((len(self.cache.data), self.block_size, index.dim), torch.nan)
        self.index_cache = IndexCache(keys, 0, index)

    def attend(self, q, batch):
        kernels, qk = self.kernels, self.index_qk[batch.token_slots(), batch.positions]
        kernels.cache_index_keys(
            qk[:, -1], self.weight, 1e-6, self.cos_sin, self.index_cache, batch
        )
        selected = kernels.select_groups(qk[:, :-1].contiguous(), self.index_cache, batch)
        real = int(batch.query_start[-1])
        self.selections.append(selected[:real].cpu().clone())
        if self.given:
            selected[:real] = self.given[len(self.selections) - 1]
        return kernels.sparse_attention(q, selected, self.cache, batch, self.spec)


def check_sparse_attention(kernels, spec, lengths, steps, **options):
    """In 16 bits, a close score may rank differently, so attention is compared on our groups."""
    ours = PagedSparse(kernels, spec, lengths, **options)
    out = torch.cat(ours.run(steps, padding=1))
    reference = Kernels(torch.device("cpu"), kernels.dtype)
    theirs = PagedSparse(reference, spec, lengths, given=ours.selections, **options)
    assert_close(out, torch.cat(theirs.run(steps)), kernels.dtype)
    assert_close(*(each.index_cache.data.nan_to_num(9) for each in (ours, theirs)), kernels.dtype)
    chosen, expected = torch.cat(ours.selections), torch.cat(theirs.selections)
    assert (chosen[:, -1] >= spec.index.num_selected).any()
    agreement = (chosen == expected).all(1).float().mean()
    assert agreement >= (1 if kernels.dtype == torch.float32 else 0.95)


def check_hyper_connections(kernels, size=37, count=3):
    dtype, reference = kernels.dtype, Kernels(torch.device("cpu"), kernels.dtype)
    x, y = (randn(5, count, size, dtype=dtype, seed=seed) for seed in (1, 2))
    y[0] = 0  # a score of exactly 0
    inputs = {"x": x, "y": y, "wide": randn(5, size + count, dtype=dtype, seed=3)}
    inputs |= {"streams": randn(5, count * size, seed=4), "weight": randn(count, size, seed=5)}
    calls = [
        lambda k, t: k.add_to_streams(None, t.wide[:, None, :size], count),
        lambda k, t: k.add_to_streams(t.streams, t.x, count),
        lambda k, t: k.add_to_streams(t.streams, t.x[:, :1], count, t.wide[:, size:]),
        lambda k, t: k.rms_norm(t.streams.unflatten(1, (count, size)), t.weight, 1e-6),
        lambda k, t: k.mix_streams(t.x, t.y),
        lambda k, t: k.gate_by_match(t.wide[:, :size], t.x, t.y),
    ]
    for call in calls:
        ours, theirs = (
            call(k, SimpleNamespace(**{n: t.to(k.device, copy=True) for n, t in inputs.items()}))
            for k in (kernels, reference)
        )
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, ours.dtype)
