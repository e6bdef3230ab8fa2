"""Merges --hf-overrides with its short flags, and refuses values that contradict each other."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from minivllm.config.checkpoint.hf_fields import ALIASES, Fields
from minivllm.config.options.engine_options import EngineOptions
from minivllm.config.options.option import flag
from minivllm.protocol.errors import ConfigError


def read_overrides(args: EngineOptions) -> Fields:
    """The fields that replace those of config.json."""
    short = {"rope_scaling": args.rope_scaling, "rope_theta": args.rope_theta}
    short = {name: value for name, value in short.items() if value is not None}
    try:
        short, full = json.loads(json.dumps([short, args.hf_overrides or {}]))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"--hf-overrides must hold only JSON values: {error}.") from error

    options = [(flag(key), key, value) for key, value in short.items()]
    options += [(f"--hf-overrides.{key}", key, value) for key, value in full.items()]
    if isinstance(text := full.get("text_config"), dict):
        # The text model's model_type and architectures may differ from the outer config's.
        shared = (key for key in text if key not in ("model_type", "architectures"))
        options += [(f"--hf-overrides.text_config.{key}", key, text[key]) for key in shared]
    seen: dict[str, tuple[str, Any]] = {}
    for option, key, given in options:
        for setting, value in _settings(key, given):
            other, other_value = seen.setdefault(setting, (option, value))
            if other_value != value:
                raise ConfigError(
                    f"{other} sets {setting} to {json.dumps(other_value)}, but {option} sets it "
                    f"to {json.dumps(value)}. Give only one."
                )
    return short | full


def _settings(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The settings that one override makes, named alike for all spellings of the field."""
    if key in ("rope_scaling", "rope_parameters") and isinstance(value, dict):
        rope = value["full_attention"] if isinstance(value.get("full_attention"), dict) else value
        rope = {
            "rope_type" if name == "type" else name: each
            for name, each in rope.items()
            if each is not None and not name.endswith("_attention")
        }
        value = dict(rope)
        for name in ("rope_theta", "partial_rotary_factor"):
            if name in rope:
                yield name, rope.pop(name)
        if rope:
            yield "the rotary scaling", rope
    yield (ALIASES | {"torch_dtype": "dtype"}).get(key, key), value
