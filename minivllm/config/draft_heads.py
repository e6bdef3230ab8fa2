"""The configs of draft heads: the MTP head inside a checkpoint, and a separate EAGLE-3 head."""

from __future__ import annotations

from dataclasses import replace

from minivllm.config.checkpoint.hf_fields import read_fields
from minivllm.config.checkpoint.locate import locate
from minivllm.config.family import MODELS_PACKAGE, family_of_class
from minivllm.config.model import ModelConfig
from minivllm.config.options.engine_options import EngineOptions
from minivllm.protocol.errors import ConfigError

_LAYERS = "eagle_aux_hidden_state_layer_ids"
_REMEDY = "Choose an EAGLE-3 head that was trained for this model."


def mtp_config(target: ModelConfig) -> ModelConfig | None:
    """The head as a model of its own, or None if the target has none.

    config.json cannot tell: transformers saves its MTP fields again, and drops the tensors.
    """
    family = family_of_class(target.model_class)
    if not family.mtp_class:
        return None
    head = replace(target, model_class=f"{MODELS_PACKAGE}.{family.mtp_class}")
    if target.load_format == "dummy":
        return head
    prefix = family.mtp_prefix.format(layers=target.hf_fields.get("num_hidden_layers"))
    names = [name for name in target.checkpoint.tensor_names() if name.startswith(prefix)]
    # Quantizers often leave the head, or a part of it, in floats, and do not list it as ignored.
    parts = (name.rpartition(".") for name in names)
    quantized = {layer for layer, _, kind in parts if kind not in ("weight", "bias")}
    fields = target.hf_fields | {"only_quantized_layers": sorted(quantized)}
    return replace(head, hf_fields=fields) if names else None


def eagle3_config(args: EngineOptions, target: ModelConfig) -> ModelConfig:
    """Reads speculators' or SpecForge's config, and checks it against the target."""
    name = str(args.model)
    if (source := locate(args)).gguf:
        raise ConfigError(f"{name} is GGUF. Name the EAGLE-3 head's safetensors checkpoint.")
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
