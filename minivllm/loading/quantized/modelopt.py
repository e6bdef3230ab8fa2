"""Checkpoints from NVIDIA's Model Optimizer (ModelOpt): NVFP4, FP8, or a choice for each layer."""

from __future__ import annotations

import fnmatch
import itertools
import re
from typing import Any

from minivllm.loading.quantized.fp4 import Fp4Reader
from minivllm.loading.quantized.fp8 import ByteReader
from minivllm.loading.quantized.reader import Format, QuantizedReader
from minivllm.loading.quantized.settings import group_size, refuse, setting


def modelopt(config: dict[str, Any]) -> Format:
    """config.json has `ignore` where hf_quant_config.json has `exclude_modules`."""
    excluded = [*(config.get("ignore") or []), *(config.get("exclude_modules") or [])]
    is_excluded = re.compile("|".join(map(fnmatch.translate, excluded)) or "(?!)").match
    if config["quant_algo"] == "MIXED_PRECISION":
        usual, chosen = (
            None,
            {name: _reader(own) for name, own in config["quantized_layers"].items()},
        )
    else:
        usual, chosen = _reader(config), {}
    groups = (config.get("config_groups") or {}).values()
    kinds = {"Linear", *(target for group in groups for target in group.get("targets", ()))}

    def reader_for(name: str, kind: str) -> QuantizedReader | None:
        # All of a layer's experts may be listed as one module.
        modules = [*itertools.accumulate(name.split("."), "{}.{}".format)]
        if listed := [chosen[module] for module in modules if module in chosen]:
            return listed[-1]
        return usual if kind in kinds and not any(map(is_excluded, modules)) else None

    return reader_for


def _reader(config: dict[str, Any]) -> QuantizedReader:
    algorithm = config["quant_algo"].upper()
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        setting(config, "ModelOpt's NVFP4", "group_size", 16)
        return Fp4Reader("fp4", 16, global_scale="weight_scale_2")
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return ByteReader("fp8", 0, quantizes_inputs=True)
    if algorithm != "FP8_PB_WO":  # per block, weights only
        refuse(f"ModelOpt's {algorithm}")
    size = group_size("ModelOpt's FP8", config.get("group_size") or 128)
    return ByteReader("fp8", size, block_rows=size)
