"""AWQ checkpoints, as AutoAWQ's GEMM kernels store them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from minivllm.kernels.quantized import unpack
from minivllm.loading.quantized.reader import SCALE_TYPES, Expected, Format, Get, QuantizedReader
from minivllm.loading.quantized.settings import group_size, naming, setting

_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # AWQ packs output i of eight into nibble _NIBBLES[i]


def awq(config: dict[str, Any]) -> Format:
    allowed = {"bits": 4, "w_bit": 4, "version": "gemm", "format": "gemm", "zero_point": True}
    for key, value in allowed.items():
        setting(config, "AWQ", key, value)
    setting(config, "AWQ", "backend", "autoawq", "auto")
    size = config.get("group_size") or config.get("q_group_size") or 128
    reader = AwqReader("int4", group_size("AWQ", size))
    is_skipped = naming([*(config.get("modules_to_not_convert") or []), "lm_head"])
    return lambda name, kind: None if kind != "Linear" or is_skipped(name) else reader


class AwqReader(QuantizedReader):
    marker = "qweight"

    def expected(self, height: int, width: int) -> dict[str, Expected]:
        return {
            "qweight": Expected(["I32"], [(width, height // 8)]),
            "qzeros": Expected(["I32"], [(self.groups(width), height // 8)]),
            "scales": Expected(SCALE_TYPES, [(self.groups(width), height)]),
        }

    def read(self, get: Get, rows: slice, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
        eights = slice(rows.start // 8, rows.stop // 8)
        words = get("qweight")[columns, eights].clone(memory_format=torch.contiguous_format)
        # Eight inputs by eight outputs are a square of nibbles, which three swaps transpose.
        for distance, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
            upper, lower = words.unflatten(0, (-1, 2, distance)).unbind(1)
            difference = (upper >> 4 * distance ^ lower) & mask
            lower ^= difference
            upper ^= difference << 4 * distance
        words = words.unflatten(0, (-1, 8))[:, _NIBBLES].permute(2, 1, 0).flatten(0, 1)
        zeros = unpack(get("qzeros")[:, eights], 4).unflatten(1, (-1, 8))[..., _NIBBLES]
        return words, get("scales")[:, rows].T, zeros.flatten(1).T
