"""Worker: picks the device, loads the model onto it, and decides how much can run there."""

from __future__ import annotations

import logging
import time

import torch

from minivllm.config import VllmConfig
from minivllm.models.loader import load_weights
from minivllm.models.registry import build_model, weight_bytes
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.errors import ConfigError
from minivllm.worker.capacity import format_bytes, plan_capacity
from minivllm.worker.cpu_model_runner import CPUModelRunner
from minivllm.worker.model_runner import ModelRunner

logger = logging.getLogger(__name__)


class Worker:
    def __init__(self, config: VllmConfig) -> None:
        started = time.monotonic()
        model_config = config.model_config
        size = weight_bytes(model_config)  # refuses what we cannot run, before any download
        self.runner = _runner_for(config)
        self.runner.check_room_for_weights(size)
        model = build_model(model_config, self.runner.kernels)
        load_weights(model, model_config)
        self.runner.set_model(model)
        logger.info(
            "Loaded %s: %s in %s, %.1f s",
            model_config.model,
            format_bytes(size),
            model_config.dtype,
            time.monotonic() - started,
        )

    def plan_capacity(self) -> EngineInfo:
        return plan_capacity(self.runner)

    def initialize(self, info: EngineInfo) -> None:
        self.runner.initialize(info)
        self.runner.capture_graphs()
        logger.info(
            "Device: %s. Kernels: %s. KV cache: %s tokens (%s), enough for %.1f requests of %s",
            info.device_name,
            info.kernels,
            f"{info.kv_cache_tokens:,}",
            format_bytes(info.kv_cache_bytes),
            info.kv_cache_tokens / info.max_model_len,
            f"{info.max_model_len:,}",
        )

    def shutdown(self) -> None:
        if hasattr(self, "runner"):
            del self.runner


def _runner_for(config: VllmConfig) -> ModelRunner:
    if config.device_config.device == "cuda":
        found = "found no CUDA device" if not torch.cuda.is_available() else "has no GPU runner yet"
        raise ConfigError(f"--device is cuda, but minivllm {found}. Pass --device cpu.")
    return CPUModelRunner(config)
