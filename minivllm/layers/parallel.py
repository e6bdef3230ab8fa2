"""The linear layers around a part that tensor-parallel ranks divide: heads, or an MLP's inside."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from minivllm.config.sharding import check_heads
from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import Scheme
from minivllm.layers.linear import Linear


class QKVLinear(Linear):
    """Gives this rank's heads. Where KV heads are fewer than ranks, several hold the same one."""

    def __init__(
        self,
        kernels: Kernels,
        in_features: int,
        heads: tuple[int, int],
        dim: int,
        **options: Any,
    ) -> None:
        """`heads` are the model's, for queries and for KV. The options are Linear's."""
        (num_heads, num_kv_heads), ranks = heads, kernels.ranks
        check_heads(ranks.tp_size, num_heads, num_kv_heads)
        q, group = ranks.share(num_heads, unit=1), num_heads // num_kv_heads
        kv = range(q.start // group, (q.stop - 1) // group + 1)
        self.heads = [len(q), len(kv), len(kv)]
        counts = {"q_proj": num_heads, "k_proj": num_kv_heads, "v_proj": num_kv_heads}
        outputs = {name: count * dim for name, count in counts.items()}
        rows = [range(own.start * dim, own.stop * dim) for own in (q, kv, kv)]
        super().__init__(kernels, in_features, outputs, rows=rows, **options)


class RowParallelLinear(Linear):
    """Takes this rank's share of the inputs, and gives the whole result on every rank."""

    def __init__(
        self, kernels: Kernels, in_features: int, outputs: int, unit: int = 0, **options: bool
    ) -> None:
        """`unit` is that of `Ranks.divide`. The options are Linear's."""
        ranks = self._ranks = kernels.ranks
        shares = ranks.divide(in_features, unit)
        self._in_widths, self._out_widths = [*map(len, shares)], list[int]()
        columns = shares[ranks.tp_rank]
        super().__init__(kernels, in_features, outputs, rows=None, columns=columns, **options)

    def allocate(self, scheme: Scheme | None) -> None:
        """In activation order a group's inputs lie on all ranks, so the outputs are divided."""
        if scheme and scheme.is_ordered and self._ranks.tp_size > 1 and self.is_held:
            self._out_widths = [*map(len, self._ranks.divide(self.out_features))]
            self.keep([[self._ranks.share(self.out_features)]], range(self.in_features))
        super().allocate(scheme)

    def forward(self, x: Tensor) -> Tensor:
        if self._out_widths:
            x = super().forward(self.kernels.gather_ranks(x, self._in_widths))
            return self.kernels.gather_ranks(x, self._out_widths)
        x = super().forward(x)
        return self.kernels.sum_ranks(x) if len(self._in_widths) > 1 else x
