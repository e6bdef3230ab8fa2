"""Brings config.json into one spelling, whichever architecture or transformers wrote it."""

from __future__ import annotations

import math
from typing import Any

from minivllm.protocol.errors import ConfigError

Fields = dict[str, Any]

ROTARY_KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor")
ALIASES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
    "max_seq_len": "max_position_embeddings",
    "max_target_positions": "max_position_embeddings",
}
# What transformers assumes where a published config is silent.
_GEMMA2 = {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096}
_GEMMA3 = _GEMMA2 | {"vocab_size": 262_208, "max_position_embeddings": 131_072}
_LLAMA = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_DEFAULTS: dict[str, Fields] = {
    "gemma2": _GEMMA2 | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gpt2": {"max_position_embeddings": 1024},
    "idefics3": _LLAMA,
    "smolvlm": _LLAMA,
    "qwen2_5_vl": {"rms_norm_eps": 1e-5},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "phi3": {"original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
}
# In a model with several parts, these describe the whole.
_OUTER = ("architectures", "model_type", "dtype", "torch_dtype", "eos_token_id")
# A null in one of these turns something off, or derives a size. Elsewhere it means "not set".
_MEANINGFUL_NULLS = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "head_dim",
    "num_key_value_heads",
    "rope_parameters",
    "rope_scaling",
    "sliding_window",
    "truncate",
)


def read_fields(stored: Fields, overrides: Fields) -> Fields:
    """The text model's fields at the top, and all its rotary settings in rope_parameters."""
    stored, overrides = _flat(stored), _flat(overrides)
    model_type = str((stored | overrides).get("model_type"))
    fields = _DEFAULTS.get(model_type, {}) | _without_nulls(stored | overrides)
    if vision := _object(fields, "vision_config"):
        fields["vision_config"] = _without_nulls(vision)
    rope: Fields = {}
    for layer in (stored, overrides):
        given = _object(layer, "rope_parameters") | _object(layer, "rope_scaling")
        if sliding := _object(given, "sliding_attention"):  # settings by type of layer
            fields["sliding_rope_parameters"] = _completed(sliding, fields)
        given = _object(given, "full_attention") | given
        if "rope_parameters" in layer or "rope_scaling" in layer:  # replaces the kind of scaling
            rope = {k: v for k, v in rope.items() if k in ROTARY_KEYS}
        rope |= {k: layer[k] for k in ("rope_theta", "partial_rotary_factor") if layer.get(k)}
        rope |= {k: v for k, v in _without_nulls(given).items() if not k.endswith("_attention")}
    fields["rope_parameters"] = _completed(rope, fields)
    return {k: v for k, v in fields.items() if k not in ("rope_scaling", "rope_theta")}


def context_lengths(fields: Fields) -> tuple[int, int]:
    """The default of max_model_len, and the most that the model was made for. As in vLLM."""
    length, rope = fields.get("max_position_embeddings") or 2048, fields["rope_parameters"]
    original = rope.get("original_max_position_embeddings", length)
    for name, value in ("", length), ("original_", original):
        if not isinstance(value, int) or value < 2:
            raise ConfigError(f"The model's {name}max_position_embeddings cannot be {value!r}.")
    length -= first_position(fields)
    factor, longest = rope.get("factor"), length
    is_counted = str(fields.get("model_type")).startswith("gemma3")
    if isinstance(factor, int | float) and math.isfinite(factor) and not is_counted:
        base = {"linear": length, "dynamic": length, "yarn": original}.get(rope["rope_type"], 0)
        longest = max(length, int(base * factor))
    # These two change their frequencies past the original length. We fix the frequencies at those
    # for max_model_len, so a longer default would change the answers to short prompts too.
    unscaled: dict[str, int] = {"dynamic": length, "longrope": min(original, length)}
    return unscaled.get(rope["rope_type"], longest), longest


def first_position(fields: Fields) -> int:
    """The row of a table of positions that the first token takes."""
    if fields.get("model_type") not in ("roberta", "xlm-roberta", "camembert"):
        return 0
    return 2 if fields.get("pad_token_id") is None else fields["pad_token_id"] + 1


def _without_nulls(fields: Fields) -> Fields:
    """Without the nulls that only say that a field is not set, so that its default applies."""
    return {k: v for k, v in fields.items() if v is not None or k in _MEANINGFUL_NULLS}


def _flat(fields: Fields) -> Fields:
    outer = {name: fields[name] for name in _OUTER if fields.get(name) is not None}
    text = _object(fields, "text_config")
    flat = text | fields | _without_nulls(text) | outer
    for alias, own in ALIASES.items():
        if flat.get(own) is None and flat.get(alias) is not None:
            flat[own] = flat[alias]
    return flat


def _completed(rope: Fields, fields: Fields) -> Fields:
    """With its type, and the lengths that this type reads."""
    rope = _without_nulls(rope)
    old_kind = rope.pop("type", None)
    kind = str(rope.get("rope_type") or old_kind or "default")
    if kind == "su" or (kind, fields.get("model_type")) == ("yarn", "phi3"):
        kind = "longrope"  # under its earlier names
    kind = "default" if kind == "mrope" else kind  # mrope_section tells of that
    trained, original = fields.get("max_position_embeddings"), "original_max_position_embeddings"
    if kind in ("dynamic", "yarn", "longrope"):
        rope["max_position_embeddings"] = trained or 2048
    if kind in ("llama3", "yarn", "longrope"):
        rope[original] = fields.get(original) or rope.get(original) or trained or 2048
    return rope | {"rope_type": kind}


def _object(fields: Fields, key: str) -> Fields:
    if not isinstance(fields.get(key) or {}, dict):
        raise ConfigError(f"The model's {key} must be a JSON object, got {fields[key]!r}.")
    return fields.get(key) or {}
