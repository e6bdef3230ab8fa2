"""A model's config and class as transformers reads them, with the user's overrides."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.auto import modeling_auto

from minivllm.config import ModelConfig
from minivllm.config.checkpoint.hf_fields import ROTARY_KEYS

_GENERATORS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)


class UnfitError(Exception):
    """The transformers backend cannot run a model. The message is a clause that says why."""


def read_config(model: ModelConfig) -> Any:
    """Reads config.json and not `hf_fields`, so that `verify` checks minivllm's parsing too."""
    stored = model.checkpoint.read_json("config.json") or {}
    overrides = dict(model.hf_overrides)
    overrides |= overrides.pop("text_config", None) or {}
    plain = {name: value for name, value in overrides.items() if name not in ROTARY_KEYS}
    if isinstance(stored.get("text_config"), dict):
        stored["text_config"] |= {k: v for k, v in plain.items() if k != "model_type"}
    stored |= plain
    # The quantization config may come from a file other than config.json.
    if quantization := model.hf_fields.get("quantization_config"):
        stored["quantization_config"] = quantization
    if str(stored.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise UnfitError(
            f"transformers {transformers.__version__} does not know the model_type "
            f"{stored.get('model_type')!r}, and code from a model's repository is never run"
        )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(stored))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)

    rope = getattr(config.get_text_config(), "rope_parameters", None)
    if rope and len(plain) < len(overrides):  # transformers would ignore some RoPE override keys
        rope.get("sliding_attention", {}).update(model.hf_fields.get("sliding_rope_parameters", {}))
        rope = rope.get("full_attention", rope)
        for name in rope.keys() - {*ROTARY_KEYS}:
            del rope[name]
        rope |= model.hf_fields["rope_parameters"]
    return config


def model_class(config: Any, *, must_be_named: bool) -> Any:
    """`must_be_named` refuses a checkpoint of another class, such as a classifier."""
    names = [table[config.model_type] for table in _GENERATORS if config.model_type in table]
    named = [name for name in config.architectures or names if name in names]
    if not (named if must_be_named else names) or config.is_encoder_decoder:
        raise UnfitError("it is not a decoder that generates text")
    return getattr(transformers, (named or names)[0])


def pin_rotary(model: nn.Module, length: int) -> None:
    """Pin length-dependent rotary frequencies to those for `length`, as built-in models do."""
    module: Any
    for module in model.modules():
        if not hasattr(module, "rope_type"):
            continue
        kinds = vars(module).setdefault("unpinned_rope_type", module.rope_type)
        is_by_layer = isinstance(kinds, dict)
        for layer_type, kind in kinds.items() if is_by_layer else [(None, kinds)]:
            if kind in ("dynamic", "longrope"):
                compute: Any = ROPE_INIT_FUNCTIONS[kind]
                frequencies, _ = compute(module.config, seq_len=length, layer_type=layer_type)
                table = getattr(module, f"{layer_type}_inv_freq" if layer_type else "inv_freq")
                table.copy_(frequencies)
                module.rope_type = dict.fromkeys(kinds, "default") if is_by_layer else "default"
