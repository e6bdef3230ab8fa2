"""From a config's architecture to its model class."""

from __future__ import annotations

import logging
import math

import torch

from minivllm.config import ModelConfig
from minivllm.config.model_registry import ModelRegistry, load_model_class
from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import BYTES_PER_WEIGHT, QUANTIZATIONS
from minivllm.layers.linear import Embedding, Linear
from minivllm.models.causal_lm import CausalLM
from minivllm.models.pooling import PoolingModel
from minivllm.models.quantized.formats import allocate
from minivllm.protocol.errors import ConfigError

logger = logging.getLogger(__name__)


def build_model(config: ModelConfig, kernels: Kernels) -> CausalLM:
    """The model, with room for its weights."""
    model = _construct(config, kernels)
    if config.pooling:
        model = PoolingModel(model, config.pooling, kernels)
    allocate(model, config)
    return model


def _construct(config: ModelConfig, kernels: Kernels) -> CausalLM:
    if config.model_class is None:
        return _from_transformers(config, kernels)
    model = load_model_class(config.model_class)(config.hf_fields, kernels)
    if config.max_model_len > (model.max_positions or math.inf):
        raise ConfigError(
            f"--max-model-len is {config.max_model_len:,}, but the model has learned only "
            f"{model.max_positions:,} positions. Lower it."
        )
    return model


def _from_transformers(config: ModelConfig, kernels: Kernels) -> CausalLM:
    name = ", ".join(map(str, config.architectures)) or config.hf_fields.get("model_type")
    if config.model_impl in ("minivllm", "vllm"):
        reason = f"--model-impl {config.model_impl} rules out the transformers back end"
    else:
        from minivllm.models.hf.model import TransformersForCausalLM, UnfitError

        try:
            model = TransformersForCausalLM(config, kernels)
        except UnfitError as error:
            reason = f"The transformers back end cannot run it: {error}"
        else:
            if kernels.device.type != "meta":
                logger.warning("Running %s on the transformers back end.", name)
            return model
    ours = ", ".join(ModelRegistry.get_supported_archs())
    raise ConfigError(
        f"The architecture of {config.model}, {name}, is not supported. {reason}. Choose a "
        f"decoder with ordinary attention, or one of {ours}. ModelRegistry adds others."
    )


def weight_bytes(config: ModelConfig, kernels: Kernels | None = None) -> int:
    """The memory that the weights will take on these kernels, found without taking any."""
    dtype = getattr(torch, config.dtype)
    model = build_model(config, Kernels(torch.device("meta"), dtype))
    size: float = sum(math.prod(w.shape) for w in model.weights().values()) * dtype.itemsize
    is_native = kernels.rounds_weights if kernels else not torch.cuda.is_available()
    bits = QUANTIZATIONS.get(config.quantization or "") if is_native else None
    for layer in model.modules():
        if isinstance(layer, Linear) and not layer.is_exact:
            count = layer.out_features * layer.in_features
            size -= count * dtype.itemsize
            if bits:
                size += count * BYTES_PER_WEIGHT[bits[isinstance(layer, Embedding)]]
            else:
                size += layer.matrix.data.nbytes
    return int(size)
