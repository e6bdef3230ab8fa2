"""FP8 checkpoints. Their reader serves any format with a byte for each weight."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from minivllm.loading.quantized.reader import SCALE_TYPES, Expected, Format, Get, QuantizedReader
from minivllm.loading.quantized.settings import group_size, naming, refuse, setting


def fp8(config: dict[str, Any]) -> Format:
    setting(config, "FP8", "fmt", "e4m3")
    setting(config, "FP8", "expert_dtype", "fp8")
    setting(config, "FP8", "activation_scheme", "dynamic", "static")
    rows, columns = config.get("weight_block_size") or (1, -1)
    reader = ByteReader("fp8", group_size("FP8", columns), quantizes_inputs=True, block_rows=rows)
    skipped = config.get("modules_to_not_convert") or config.get("ignored_layers") or []
    is_skipped = naming([*skipped, "lm_head"])
    return lambda name, kind: None if kind != "Linear" or is_skipped(name) else reader


@dataclass(frozen=True)
class ByteReader(QuantizedReader):
    """A scale for each block of `block_rows` by `group`, or one for the whole matrix."""

    block_rows: int = 1
    has_zeros: bool = False

    marker = "weight_scale"
    aliases: ClassVar = {"weight_scale_inv": "weight_scale"}  # weight_scale_inv is a multiplier

    def __post_init__(self) -> None:
        if not isinstance(self.block_rows, int) or self.block_rows < 1:
            refuse(f"blocks of {self.block_rows!r} rows")

    def expected(self, height: int, width: int) -> dict[str, Expected]:
        blocks, groups = -(-height // self.block_rows), self.groups(width)
        shapes: list[tuple[int, ...]] = [(blocks, groups), (blocks, 1, groups, 1)]
        if not self.group:
            shapes += [(height,), (), (1,), (1, 1)]
        elif blocks == groups == 1:
            shapes.append(())
        return {
            "weight": Expected(["F8_E4M3" if self.code == "fp8" else "I8"], [(height, width)]),
            "weight_scale": Expected(SCALE_TYPES, shapes),
        } | ({"weight_zero_point": Expected(["I8"], shapes)} if self.has_zeros else {})

    def read(self, get: Get, rows: slice, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
        def by_row(name: str) -> Tensor:
            values = torch.atleast_1d(get(name)).float()
            blocks = torch.arange(rows.start, rows.stop) // self.block_rows % len(values)
            return values.view(len(values), -1)[blocks]

        zeros = by_row("weight_zero_point") if self.has_zeros else torch.tensor(0)
        return get("weight")[rows, columns], by_row("weight_scale"), zeros
