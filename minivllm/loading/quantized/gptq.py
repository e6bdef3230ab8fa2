"""GPTQ checkpoints, as AutoGPTQ and GPTQModel store them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from minivllm.kernels.quantized import unpack
from minivllm.loading.quantized.reader import SCALE_TYPES, Expected, Format, Get, QuantizedReader
from minivllm.loading.quantized.settings import group_size, naming, setting


def gptq(config: dict[str, Any]) -> Format:
    usual, blocks = _reader(config), config.get("modules_in_block_to_quantize")
    is_chosen = naming([name for names in blocks for name in names] if blocks else [".*"])
    # GPTQModel's `dynamic` rules: the first matching pattern skips a layer, or changes its config.
    rules = [
        (re.compile(key.removeprefix("-:").removeprefix("+:")),
         None if key.startswith("-:") else _reader(config | changes))
        for key, changes in (config.get("dynamic") or {}).items()
    ]  # fmt: skip

    def reader_for(name: str, kind: str) -> QuantizedReader | None:
        if kind != "Linear" or not (config.get(name) if name == "lm_head" else is_chosen(name)):
            return None
        return next((reader for pattern, reader in rules if pattern.match(name)), usual)

    return reader_for


def _reader(config: dict[str, Any]) -> GptqReader:
    bits = setting(config, "GPTQ", "bits", 4, 8)
    forms = [setting(config, "GPTQ", k, "gptq", "gptq_v2") for k in ("checkpoint_format", "format")]
    setting(config, "GPTQ", "is_marlin_format", False)
    setting(config, "GPTQ", "pack_dtype", "int32")
    setting(config, "GPTQ", "rotation", None)
    group = group_size("GPTQ", config.get("group_size", 128))
    is_ordered = bool(group and config.get("desc_act") and not config.get("static_groups"))
    return GptqReader(f"int{bits}", group, is_ordered, lowers_zeros="gptq_v2" not in forms)


@dataclass(frozen=True)
class GptqReader(QuantizedReader):
    lowers_zeros: bool = True  # the first version of the format stores each zero point minus 1

    marker, group_ids = "qweight", "g_idx"

    def expected(self, height: int, width: int) -> dict[str, Expected]:
        return {
            "qweight": Expected(["I32"], [(self.words(width), height)]),
            "qzeros": Expected(["I32"], [(self.groups(width), self.words(height))]),
            "scales": Expected(SCALE_TYPES, [(self.groups(width), height)]),
        }

    def read(self, get: Get, rows: slice, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
        ones = (0x11111111 if self.code == "int4" else 0x01010101) * self.lowers_zeros
        zeros = unpack(get("qzeros") + ones, self.scheme.bits)[:, rows].T
        words, zeros = self.signed(get("qweight")[self.words_of(columns), rows].T, zeros)
        return words, get("scales")[:, rows].T, zeros
