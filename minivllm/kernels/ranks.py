"""Ranks: a worker's place among those that share a model. Layers find it in `kernels.ranks`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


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
