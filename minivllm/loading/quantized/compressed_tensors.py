"""compressed-tensors checkpoints, which llm-compressor makes."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from minivllm.kernels.quantized import unpack
from minivllm.loading.quantized.fp4 import Fp4Reader
from minivllm.loading.quantized.fp8 import ByteReader
from minivllm.loading.quantized.reader import SCALE_TYPES, Expected, Format, Get, QuantizedReader
from minivllm.loading.quantized.settings import group_size, refuse, setting

_NAME = "compressed-tensors"
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


def compressed_tensors(config: dict[str, Any]) -> Format:
    setting(config.get("sparsity_config") or {}, _NAME, "format", "dense")
    if config.get("transform_config"):
        refuse(f"{_NAME} with a transform_config")
    readers: dict[str, QuantizedReader | None] = {}
    for group in config["config_groups"].values():
        readers |= dict.fromkeys(group["targets"], _reader(group, config.get("format")))
    ignored: dict[str, QuantizedReader | None] = dict.fromkeys(config.get("ignore") or [])
    # The ignore list takes precedence. Within a list, a name goes before a pattern, then a class.
    tables = [
        (table, [(re.compile(key[3:]), key) for key in sorted(table) if key.startswith("re:")])
        for table in (ignored, readers)
    ]

    def reader_for(name: str, kind: str) -> QuantizedReader | None:
        for table, patterns in tables:
            for key in (name, *(key for pattern, key in patterns if pattern.match(name)), kind):
                if key in table:
                    return table[key]
        return None

    return reader_for


def _reader(group: dict[str, Any], form: str | None) -> QuantizedReader:
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    code, input_code = _code(weights), _code(inputs)
    form = group.get("format") or form
    if group.get("output_activations"):
        refuse(f"{_NAME} with output_activations")
    if code == "fp4":  # activations are never quantized to 4 bits, so their scheme does not matter
        return _fp4_reader(weights, form)
    if code not in ("int4", "int8", "fp8") or (inputs and (input_code != code or code == "int4")):
        refuse(f"{_NAME} with {code} weights and {input_code} activations")
    form = setting({"format": form}, _NAME, "format", *_FORMATS)
    strategy = setting(weights, _NAME, "strategy", "tensor", "channel", "group", "block")
    rows, columns = 1, weights["group_size"] if strategy == "group" else -1
    if strategy == "block":
        rows, columns = weights["block_structure"]
    size, has_zeros = group_size(_NAME, columns), not weights.get("symmetric", True)
    is_ordered = strategy == "group" and weights.get("actorder") in ("group", "dynamic", True)
    if form == "pack-quantized" and code != "fp8" and strategy in ("channel", "group"):
        return PackedReader(code, size, is_ordered, has_zeros=has_zeros)
    if form == "pack-quantized" or code == "int4" or is_ordered or (has_zeros and code == "fp8"):
        refuse(f"{_NAME} with {code} weights per {strategy}, stored as {form}")
    # The kernels quantize activations only symmetrically. Asymmetric schemes keep 16-bit inputs.
    is_w8a8 = bool(inputs and inputs.get("symmetric", True)) and not has_zeros
    return ByteReader(code, size, quantizes_inputs=is_w8a8, block_rows=rows, has_zeros=has_zeros)


def _fp4_reader(weights: dict[str, Any], form: str | None) -> Fp4Reader:
    setting(weights, f"{_NAME} in fp4", "symmetric", True)
    size = weights.get("group_size")
    if (form, size) == ("mxfp4-pack-quantized", 32):
        return Fp4Reader("fp4", 32, codes="weight_packed")
    if (form, size) != ("nvfp4-pack-quantized", 16):
        refuse(f"{_NAME} with fp4 weights in groups of {size}, stored as {form}")
    return Fp4Reader(
        "fp4", 16, codes="weight_packed", global_scale="weight_global_scale", divides=True
    )


def _code(args: dict[str, Any] | None) -> str:
    if not args:
        return "unquantized"
    return f"{'fp' if args.get('type') == 'float' else 'int'}{args.get('num_bits', 8)}"


@dataclass(frozen=True)
class PackedReader(QuantizedReader):
    has_zeros: bool = False

    marker, group_ids = "weight_packed", "weight_g_idx"

    def expected(self, height: int, width: int) -> dict[str, Expected]:
        zeros = Expected(["I32"], [(self.words(height), self.groups(width))])
        return {
            "weight_packed": Expected(["I32"], [(height, self.words(width))]),
            "weight_scale": Expected(SCALE_TYPES, [(height, self.groups(width))]),
        } | ({"weight_zero_point": zeros} if self.has_zeros else {})

    def read(self, get: Get, rows: slice, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
        bits = self.scheme.bits
        zeros = torch.tensor(1 << bits - 1)
        if self.has_zeros:
            zeros = unpack(get("weight_zero_point").T, bits)[:, rows].T
        words, zeros = self.signed(get("weight_packed")[rows, self.words_of(columns)], zeros)
        return words, get("weight_scale")[rows], zeros
