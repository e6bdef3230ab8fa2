"""Ranks: a worker's place among those that share a model. Layers find it in `kernels.ranks`."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from minivllm.protocol.errors import ConfigError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from minivllm.kernels.collectives import Collectives


@dataclass(frozen=True)
class Ranks:
    """The default is a worker alone. Without its groups, a model can be built and not run."""

    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    splits_experts: bool = False  # whole experts go to ranks, and not a part of each
    layer_partition: tuple[int, ...] = ()  # the layers of each stage; none is nearly even
    tp_group: ProcessGroup | None = None
    pp_group: ProcessGroup | None = None  # those with this tp_rank, by stage

    @property
    def is_first_stage(self) -> bool:
        return self.pp_rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    @functools.cached_property
    def collectives(self) -> Collectives:
        from minivllm.kernels.collectives import Collectives

        assert self.tp_group is not None
        return Collectives(self.tp_group, self.tp_size)

    def divide(self, size: int, unit: int = 0) -> list[range]:
        """Each tensor-parallel rank's part of `size`, cut at multiples of `unit`; the first is
        the largest.

        With no unit, the cuts spare the groups of quantized weights: the large ones if that
        costs under a tenth in balance, and those of 32 if there are enough of them.
        """
        count = self.tp_size
        for step in (unit,) if unit else (128, 64, 32, 8, 1):
            steps = math.ceil(size / step)
            edges = (min(size, math.ceil(steps * r / count) * step) for r in range(count + 1))
            shares = [range(*ends) for ends in itertools.pairwise(edges)]
            is_even = max(map(len, shares)) * count <= 1.1 * size
            if all(shares) and (is_even or step <= 32 or unit):
                return shares
        raise ConfigError(
            f"--tensor-parallel-size {count} cannot divide a part of the model that has only "
            f"{size} rows or experts. Choose a size up to {size}."
        )

    def share(self, size: int, unit: int = 0) -> range:
        return self.divide(size, unit)[self.tp_rank]
