"""Finds a checkpoint's quantization_config, wherever the tool that made it has left it."""

from __future__ import annotations

import re
from typing import Any

from minivllm.config.checkpoint.hf_fields import Fields
from minivllm.config.checkpoint.interface import Checkpoint

# GPTQ and AWQ config files count only with --quantization, as dequantized models often keep them.
_OWN_FILES = {"gptq": "quantize_config.json", "awq": "quant_config.json"}
# The keys that identify a quantization config from before quant_method existed.
_SIGNS = {
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "desc_act": "gptq",
    "w_bit": "awq",
}


def find_quantization(fields: Fields, checkpoint: Checkpoint, asked: str | None) -> Fields:
    """The quantization_config to add to `fields`, or nothing for an unquantized checkpoint."""
    found: Any = fields.get("quantization_config", fields.get("compression_config"))
    method = method_of(asked or "")
    if not found and method in _OWN_FILES and (own := checkpoint.read_json(_OWN_FILES[method])):
        found = {"quant_method": method} | own
    # Most models lack ModelOpt's file, and asking the hub would keep a cached one from starting.
    if _is_modelopt(found) or (not found and (checkpoint.source.is_local or method == "modelopt")):
        # The file has the settings under "quantization". Older exports have no others.
        own = checkpoint.read_json("hf_quant_config.json") or {}
        found = own | (found or {})
        if isinstance(nested := found.pop("quantization", None), dict):
            found = nested | found
        # Without a quant_algo, only the KV cache was calibrated.
        found = found.get("quant_algo") and found | {"quant_method": "modelopt"}
    if not found or not isinstance(found, dict):
        return {}
    if not found.get("quant_method"):
        methods = (name for key, name in _SIGNS.items() if key in found)
        found = found | {"quant_method": next(methods, "an unnamed method, such as MLX's")}
    return {"quantization_config": found}


def method_of(name: str) -> str:
    """The format that --quantization names. vLLM also has names for its kernels and variants."""
    return re.sub(r"_marlin$|(?<=^modelopt)_(fp4|mixed)$", "", name.lower())


def _is_modelopt(found: Any) -> bool:
    if not isinstance(found, dict):
        return False
    if method := found.get("quant_method"):
        return method_of(str(method)) == "modelopt"
    return "quant_algo" in found or "producer" in found
