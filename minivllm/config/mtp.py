"""Finds the multi-token prediction (MTP) head in a model's checkpoint, without its weights."""

from __future__ import annotations

from dataclasses import replace

from minivllm.config.checkpoint.content import tensor_names
from minivllm.config.family import MODELS_PACKAGE, family_of_class
from minivllm.config.model import ModelConfig

MTP_PREFIX = "mtp."


def has_mtp_head(target: ModelConfig) -> bool:
    """config.json cannot tell: transformers keeps its MTP fields, and drops the tensors."""
    if not family_of_class(target.model_class).mtp_class or target.load_format == "dummy":
        return False
    return any(name.startswith(MTP_PREFIX) for name in tensor_names(target.source))


def mtp_config(target: ModelConfig) -> ModelConfig | None:
    """The head as a model of its own, or None if the target has none."""
    head = family_of_class(target.model_class).mtp_class
    if head and (target.load_format == "dummy" or has_mtp_head(target)):
        return replace(target, model_class=f"{MODELS_PACKAGE}.{head}")
    return None
