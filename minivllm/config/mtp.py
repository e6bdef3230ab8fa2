"""Finds the multi-token prediction (MTP) head in a model's checkpoint, without its weights."""

from __future__ import annotations

from dataclasses import replace

from minivllm.config.checkpoint.content import tensor_names
from minivllm.config.family import MODELS_PACKAGE, family_of_class
from minivllm.config.model import ModelConfig

MTP_PREFIX = "mtp."


def mtp_config(target: ModelConfig) -> ModelConfig | None:
    """The head as a model of its own, or None if the target has none.

    config.json cannot tell: transformers saves its MTP fields again, and drops the tensors.
    """
    if not (head_class := family_of_class(target.model_class).mtp_class):
        return None
    head = replace(target, model_class=f"{MODELS_PACKAGE}.{head_class}")
    if target.load_format == "dummy":
        return head
    names = [name for name in tensor_names(target.source) if name.startswith(MTP_PREFIX)]
    # Quantizers often leave the head, or a part of it, in floats, and do not list it as ignored.
    parts = (name.rpartition(".") for name in names)
    quantized = {layer for layer, _, kind in parts if kind not in ("weight", "bias")}
    fields = target.hf_fields | {"only_quantized_layers": sorted(quantized)}
    return replace(head, hf_fields=fields) if names else None
