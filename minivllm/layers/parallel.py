"""Tensor-parallel linear layers: the sharded QKV projection and the row-parallel output."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from minivllm.config.sharding import check_heads
from minivllm.kernels.reference import Kernels
from minivllm.kernels.scheme import Scheme
from minivllm.layers.linear import Linear


class QKVLinear(Linear):
    """Projects to this rank's heads. With fewer KV heads than ranks, KV heads are replicated."""

    def __init__(
        self,
        kernels: Kernels,
        in_features: int,
        heads: tuple[int, int],
        dim: int,
        *,
        has_gate: bool = False,
        projections: str = "qkv",
        **options: Any,
    ) -> None:
        """`heads` is the unsharded (query heads, KV heads). `options` go to Linear.

        With `has_gate`, q_proj holds a gate after each query head. The output has the gates first.
        `projections` is "qk" or "q" for a layer that lacks the others.
        """
        (num_heads, num_kv_heads), ranks = heads, kernels.ranks
        check_heads(ranks.tp_size, num_heads, num_kv_heads)
        q, group = ranks.share(num_heads, unit=1), num_heads // num_kv_heads
        kv = range(q.start // group, (q.stop - 1) // group + 1)
        held = [q if name == "q" else kv for name in projections]
        self.heads = [*map(len, held)]
        outputs = {f"{name}_proj": heads[name != "q"] * dim for name in projections}
        outputs["q_proj"] *= 1 + has_gate
        rows = [range(own.start * dim, own.stop * dim) for own in held]
        super().__init__(kernels, in_features, outputs, rows=rows, **options)
        if has_gate:
            starts = [(2 * head + is_gate) * dim for is_gate in (1, 0) for head in q]
            self.keep([[range(at, at + dim) for at in starts], *self.rows[1:]], self.columns)


class RowParallelLinear(Linear):
    """Takes this rank's shard of the input features, and all-reduces the output."""

    def __init__(
        self, kernels: Kernels, in_features: int, outputs: int, unit: int = 0, **options: bool
    ) -> None:
        """Shards are cut at multiples of `unit` (see `Ranks.divide`). `options` go to Linear."""
        ranks = self._ranks = kernels.ranks
        shares = ranks.divide(in_features, unit)
        self._in_widths, self._out_widths = [*map(len, shares)], list[int]()
        columns = shares[ranks.tp_rank]
        super().__init__(kernels, in_features, outputs, rows=None, columns=columns, **options)

    def allocate(self, *schemes: Scheme | None) -> None:
        """Act-order spreads a quantization group over all ranks, so shard the outputs instead."""
        if schemes[0] and schemes[0].is_ordered and self._ranks.tp_size > 1 and self.is_held:
            self._out_widths = [*map(len, self._ranks.divide(self.out_features))]
            self.keep([[self._ranks.share(self.out_features)]], range(self.in_features))
        super().allocate(*schemes)

    def forward(self, x: Tensor) -> Tensor:
        if self._out_widths:
            x = super().forward(self.kernels.gather_ranks(x, self._in_widths))
            return self.kernels.gather_ranks(x, self._out_widths)
        x = super().forward(x)
        return self.kernels.sum_ranks(x) if len(self._in_widths) > 1 else x
