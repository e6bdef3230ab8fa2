"""Requests that run through one recurrent layer, and the checks that every backend must pass."""

import math
from typing import NamedTuple

import torch

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import GATES, DeltaRuleSpec, ForwardBatch, ScanSpec, StateCache
from tests.kernels.paged import assert_close, ints, randn


class Sizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    # "delta", "mamba" (whose groups are the key heads), or "conv" for a convolution alone
    kind: str = "delta"

    def __str__(self):
        return "x".join(map(str, self))


class Drafted(NamedTuple):
    """A request's part of a step: `count` tokens, and then draft tokens."""

    count: int
    accepted: int = 0
    rejected: int = 0


class Recurrent:
    """Sequences of random inputs, fed to a backend in any steps. Unwritten memory holds NaN."""

    def __init__(self, kernels, sizes, lengths, max_drafts=0, slot_bytes=None):
        self.kernels, (heads, dtype) = kernels, (sizes.value_heads, kernels.dtype)
        self.kind, a_log = sizes.kind, torch.linspace(-4, 1, heads).to(kernels.device)
        self.spec = spec = DeltaRuleSpec(*sizes[:4], a_log, randn(heads).to(kernels.device))
        self.width = width = spec.qkv_width
        self.heads = heads
        if self.kind == "mamba":
            skip = randn(heads, seed=7).to(kernels.device)
            self.spec = spec = ScanSpec(*sizes[:4], a_log, spec.dt_bias, skip)
        self.bias = None if self.kind == "delta" else randn(width, seed=8).to(kernels.device)
        self.weight = (randn(sizes.conv_width, width) / sizes.conv_width**0.5).to(kernels.device)
        # A token is its qkv, b and a, and a gap. Mamba's xbc and dt are in the places of qkv and a.
        self.inputs = [
            randn(max(lengths), width + 2 * heads + 16, dtype=dtype, seed=i + 1)[:length]
            for i, length in enumerate(lengths)
        ]
        for tokens in self.inputs:
            tokens[:, -16:] = torch.nan
            tokens[3:4, width + heads] = 100  # where a plain softplus overflows
        self.inputs[-1][0, :width] = 0  # a key of length 0

        shapes = [
            ((max(1, sizes.conv_width - 1 + max_drafts), width), dtype),
            (kernels.state_shape(spec), torch.float32),
            ((2 * max_drafts + 1, width + (1 if self.kind == "mamba" else 2) * heads), dtype),
        ]
        used = [math.prod(shape) * dtype.itemsize for shape, dtype in shapes]
        padded = [(size // 64 + 1) * 64 for size in used]
        stride, shape = slot_bytes or sum(padded), (len(lengths), sum(padded))
        memory = kernels.new_states(1, (len(lengths) - 1) * stride + sum(padded))
        self.memory = memory.as_strided(shape, (stride, 1)).fill_(0xFF)
        parts = [*zip(self.memory.split(padded, 1), used, shapes, strict=True)]
        self.views = [x[:, :n].view(dtype).unflatten(1, shape) for x, n, (shape, dtype) in parts]
        self.gaps = [x[:, n:] for x, n, _ in parts]
        self.done, self.accepted = [0] * len(lengths), [0] * len(lengths)

    def step(self, plan, padding=0):
        """`plan` has a count or a Drafted for each sequence. Returns the kept tokens' outputs."""
        plan = [x if isinstance(x, Drafted) else Drafted(x) for x in plan]
        active = [i for i in reversed(range(len(plan))) if plan[i].count]  # not in order of slots
        idle = [i for i in range(len(plan)) if i not in active]
        counts, device = [sum(plan[i]) for i in active], self.kernels.device
        starts = [0, *torch.tensor(counts).cumsum(0).tolist()]

        def padded(values, filler=0):
            return ints(values + [filler] * padding).to(device)

        lengths = padded([self.done[i] + sum(plan[i]) for i in active])
        batch = ForwardBatch(
            None, None, padded(starts, starts[-1]), lengths, padded(active), None, None,
            max(counts) + padding * (max(counts) > 1),  # as in a graph for mixed steps
        )  # fmt: skip
        # A padding request's counts may be left from an earlier step.
        replayed = padded([self.accepted[i] for i in active], 1)
        drafts = padded([plan[i].accepted + plan[i].rejected for i in active], 1)
        cache, before = StateCache(*self.views, replayed, drafts), self.memory[idle]

        rows, like = [], self.inputs[0]
        for i in active:
            rows.append(self.inputs[i][self.done[i] :][: plan[i].count + plan[i].accepted])
            rows.append(like.new_full((plan[i].rejected, like.shape[1]), torch.nan))
        rows = torch.cat([*rows, like.new_full((padding, like.shape[1]), torch.nan)]).to(device)
        x, b, a, _ = rows.split([self.width, self.heads, self.heads, 16], 1)
        qkv = self.kernels.causal_conv(x, self.weight, cache, batch, self.bias, self.kind != "conv")
        if self.kind == "delta":
            out = self.kernels.gated_delta_rule(qkv, b, a, cache, batch, self.spec)
        elif self.kind == "mamba":
            out = self.kernels.selective_scan(qkv, a, cache, batch, self.spec)
        else:
            out = qkv[:, :0]
        assert torch.equal(self.memory[idle], before)
        assert all((gap == 0xFF).all() for gap in self.gaps)

        out = torch.cat([qkv, out.flatten(1)], 1).cpu()
        pieces = [out[:0]] * len(plan)
        for i, start in zip(active, starts, strict=False):
            pieces[i] = out[start:][: plan[i].count + plan[i].accepted]
            self.done[i], self.accepted[i] = self.done[i] + len(pieces[i]), plan[i].accepted
        return pieces

    def run(self, steps, padding=0):
        """The outputs of both kernels, side by side, for one sequence after another."""
        results = [self.step(plan, padding) for plan in steps]
        return torch.cat([piece for pieces in zip(*results, strict=True) for piece in pieces])


def check_against_the_reference(kernels, sizes, **options):
    """Slot 0, which padding requests name, sits out the second step."""
    steps = [[Drafted(2, 1, 1), 9, 0], [0, 1, 1], [1, 0, 1]]
    ours = Recurrent(kernels, sizes, [4, 10, 2], 2, **options).run(steps, padding=2)
    reference = Kernels(torch.device("cpu"), kernels.dtype)
    assert_close(ours, Recurrent(reference, sizes, [4, 10, 2]).run([[4, 10, 2]]), kernels.dtype)


def check_chunks(kernels, sizes, chunks):
    """One sequence, whole and alone, and then in `chunks` beside another."""
    lengths = [sum(chunks), len(chunks)]
    whole, cut = Recurrent(kernels, sizes, lengths), Recurrent(kernels, sizes, lengths)
    expected = whole.run([[lengths[0], 0]])
    assert torch.equal(cut.run([[n, 1] for n in chunks], padding=1)[: lengths[0]], expected)
    assert torch.equal(cut.memory[0], whole.memory[0])


def check_drafts(kernels, sizes, max_drafts):
    """Every number of accepted tokens, each replayed beside as many new drafts as there can be."""
    counts = [max_drafts, *range(max_drafts + 1)]
    steps = [[Drafted(1, accepted, max_drafts - accepted)] for accepted in counts] + [[1]]
    length = sum(counts) + len(steps)
    plain, drafted = (Recurrent(kernels, sizes, [length], k) for k in (0, max_drafts))
    assert torch.equal(drafted.run(steps), plain.run([[length]]))
    assert torch.equal(*(x.views[1].view(torch.int32) for x in (drafted, plain)))


def check_gate(kernels, size):
    """The inputs are views, with NaN between their rows."""
    reference = Kernels(torch.device("cpu"), kernels.dtype)
    rows, other = (randn(3, n, dtype=kernels.dtype, seed=n) for n in (2 * size + 3, size))
    rows[:2, size] = torch.tensor([-200, 200])
    rows[:, -3:] = torch.nan

    def gate(kernels, kind, width, adds):
        x, addend = rows.to(kernels.device), other.to(kernels.device) if adds else None
        return kernels.gate(x[:, :size], x[:, size : size + width], kind, addend)

    for kind in GATES:
        for case in [(size, False), (size, True), (1, False), (1, True)]:
            ours = gate(kernels, kind, *case)
            assert ours.dtype == kernels.dtype
            assert_close(ours, gate(reference, kind, *case), kernels.dtype)


def check_grouped_norm(kernels, groups, size):
    x = randn(3, groups + 1, size, dtype=kernels.dtype)  # the last group is a gap between rows
    weight = randn(groups, size, seed=1)
    ours = kernels.rms_norm(x.to(kernels.device)[:, :-1], weight.to(kernels.device), 1e-5)
    expected = torch.rms_norm(x[:, :-1].float(), [size], eps=1e-5) * weight
    assert_close(ours, expected, kernels.dtype)
