"""Reads an EAGLE-3 head's config (speculators' or SpecForge's) and checks it against its target."""

from __future__ import annotations

from dataclasses import replace

from minivllm.config.checkpoint.hf_fields import read_fields
from minivllm.config.checkpoint.source import ModelSource
from minivllm.config.model import ModelConfig
from minivllm.config.options.engine_options import EngineOptions
from minivllm.protocol.errors import ConfigError

_LAYERS = "eagle_aux_hidden_state_layer_ids"
_REMEDY = "Choose an EAGLE-3 head that was trained for this model."


def head_config(args: EngineOptions, target: ModelConfig) -> ModelConfig:
    name = str(args.model)
    source = ModelSource.locate(name, args.revision, args.download_dir)
    stored = source.read_json("config.json") or {}
    nested, layer = (stored.get(key) or {} for key in ("eagle_config", "transformer_layer_config"))
    if not isinstance(nested, dict) or not isinstance(layer, dict):
        raise ConfigError(f"The config.json of {name} is malformed. Fetch the head again.")
    fields = {"model_type": "llama"} | nested | read_fields(stored | layer, {})
    sizes = fields.get("vocab_size"), fields.get("target_hidden_size") or fields.get("hidden_size")
    wanted = target.get_vocab_size(), target.hf_fields.get("hidden_size")
    if sizes != wanted:
        raise ConfigError(
            f"{name} is for a model with {sizes[0]} tokens and a hidden size of {sizes[1]}, but "
            f"{target.model} has {wanted[0]} and {wanted[1]}. {_REMEDY}"
        )
    if (num_layers := fields.get("num_hidden_layers") or 1) != 1:
        raise ConfigError(f"In {name}, num_hidden_layers is {num_layers}, not 1. {_REMEDY}")
    # target_layers lists the layers whose inputs the head reads, as speculators does. SpecForge
    # lists the layers whose outputs it reads, so those ids are shifted by one.
    depth = target.hf_fields.get("num_hidden_layers") or 0
    ids = stored.get(_LAYERS) or nested.get(_LAYERS) or [2, depth // 2, depth - 3]
    shift = int(ids is nested.get(_LAYERS))
    if not isinstance(ids, list) or any(i not in range(depth + 1 - shift) for i in ids):
        raise ConfigError(f"{name} reads the layers {ids}, but the model has {depth}. {_REMEDY}")
    fields |= {"target_layers": [int(i) + shift for i in ids], "target_hidden_size": wanted[1]}
    return replace(
        target,
        model=name,
        source=source,
        hf_fields=fields,
        model_class="minivllm.models.eagle3:Eagle3Head",
        quantization=args.quantization,
        max_model_len=int(args.max_model_len or target.max_model_len),
    )
