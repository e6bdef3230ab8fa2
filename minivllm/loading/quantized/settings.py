"""Reads the settings of a quantization_config, and refuses those that are not supported."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NoReturn

from minivllm.protocol.errors import ConfigError

SUPPORTED = (
    "AWQ (4 bits, GEMM), GPTQ (4 or 8 bits), FP8 (per tensor, channel or block), MXFP4, "
    "ModelOpt (NVFP4 or FP8) and compressed-tensors (W4A16, W8A16, W8A8, FP8, NVFP4 or MXFP4), "
    "with integers in groups of a multiple of 32"
)


def refuse(what: str) -> NoReturn:
    raise ConfigError(
        f"The checkpoint is quantized with {what}, which is not supported. Choose the model's "
        f"bf16 or fp16 checkpoint, or one in {SUPPORTED}."
    )


def setting(config: dict[str, Any], method: str, key: str, *allowed: Any) -> Any:
    """The value of `key`, which must be one of `allowed`. The first of those is the default."""
    value = config.get(key)
    value = allowed[0] if value is None else value.lower() if isinstance(value, str) else value
    if value not in allowed:
        refuse(f"{method} with {key}={value!r}")
    return value


def group_size(method: str, size: Any) -> int:
    if size != -1 and not (isinstance(size, int) and size > 0 and size % 32 == 0):
        refuse(f"{method} in groups of {size!r}")
    return max(size, 0)


def naming(patterns: list[str] | None) -> Callable[[str], Any]:
    """A test of whether any pattern matches consecutive whole parts of a layer's dotted name."""
    choices = "|".join(f"(?:{pattern.removesuffix('.')})" for pattern in patterns or ["(?!)"])
    return re.compile(rf"(?:^|\.)(?:{choices})(?:\.|$)").search
