"""MXFP4 checkpoints, as gpt-oss is published. Their reader serves any MXFP4 or NVFP4 layer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from minivllm.kernels.quantized import SCALE_DTYPES, QuantizedRows
from minivllm.kernels.scheme import Scheme
from minivllm.loading.quantized.reader import Expected, Format, Get, QuantizedReader
from minivllm.loading.quantized.settings import naming


def mxfp4(config: dict[str, Any]) -> Format:
    """Only experts are quantized, whatever else the config leaves unlisted."""
    reader, is_skipped = Fp4Reader("fp4", 32), naming(config.get("modules_to_not_convert"))
    return lambda name, kind: reader if ".experts." in name and not is_skipped(name) else None


@dataclass(frozen=True)
class Fp4Reader(QuantizedReader):
    """Two e2m1 codes in a byte, the first in its low half.

    MXFP4 has a power of two for each 32. NVFP4 has an e4m3 scale for each 16, and a global scale.
    """

    codes: str = "weight"  # the tensor's name
    global_scale: str = ""  # the tensor's name, in NVFP4
    divides: bool = False  # compressed-tensors divides by the global scale, and ModelOpt multiplies

    marker = "weight_scale"

    @property
    def scheme(self) -> Scheme:
        return Scheme("fp4", self.group, scales="e4m3" if self.global_scale else "e8m0")

    def expected(self, height: int, width: int) -> dict[str, Expected]:
        groups = self.groups(width)
        types = ["F8_E4M3"] if self.global_scale else ["U8", "F8_E8M0"]
        return {
            self.codes: Expected(["U8"], [(height, width // 2), (height, groups, self.group // 2)]),
            "weight_scale": Expected(types, [(height, groups)]),
        } | ({self.global_scale: Expected(["F32"], [(), (1,)])} if self.global_scale else {})

    def read(self, get: Get, rows: slice, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
        pairs = get(self.codes)[rows].flatten(1)[:, columns.start // 2 : -(-columns.stop // 2)]
        scales = get("weight_scale")[rows].view(SCALE_DTYPES[self.scheme.scales])
        return pairs, scales, torch.tensor(0)

    def rows(self, get: Get, rows: slice, columns: range, order: Tensor | None) -> QuantizedRows:
        found = super().rows(get, rows, columns, order)
        if not self.global_scale:
            return found
        scale = get(self.global_scale).view(1, 1)
        scale = 1 / scale if self.divides else scale
        return replace(found, block_scales=scale.repeat(len(found), 1))
