"""Worker: picks the device, loads the model onto it, and decides how much can run there."""

from __future__ import annotations

import logging
import time

from minivllm.config import VllmConfig
from minivllm.models.loader import load_weights
from minivllm.models.registry import weight_bytes
from minivllm.protocol.core import EngineInfo
from minivllm.worker.capacity import format_bytes, plan_capacity
from minivllm.worker.selection import create_runner

logger = logging.getLogger(__name__)


class Worker:
    def __init__(self, config: VllmConfig) -> None:
        started = time.monotonic()
        model_config = config.model_config
        size = weight_bytes(model_config)  # refuses what we cannot run, before any download
        self.runner = create_runner(config)
        self.runner.check_room_for_weights(size)
        self.runner.set_model(self.runner.build_model())
        load_weights(self.runner.model, model_config)
        logger.info(
            "Loaded %s: %s in %s, %.1f s",
            model_config.model,
            format_bytes(size),
            model_config.quantization or model_config.dtype,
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
            self.runner.shutdown()
            del self.runner
