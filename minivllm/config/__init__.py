"""Options and the frozen configs made from them. The names below are public."""

from minivllm.config.async_engine_args import AsyncEngineArgs
from minivllm.config.compilation import CompilationConfig, CompilationMode, CUDAGraphMode
from minivllm.config.engine_args import EngineArgs
from minivllm.config.kv_transfer import KVTransferConfig
from minivllm.config.model import ModelConfig
from minivllm.config.options.json_keys import PoolerConfig, StructuredOutputsConfig
from minivllm.config.parallel import ParallelConfig
from minivllm.config.resolved import (
    CacheConfig,
    DeviceConfig,
    LoRAConfig,
    SchedulerConfig,
    VllmConfig,
)

__all__ = [
    "AsyncEngineArgs",
    "CUDAGraphMode",
    "CacheConfig",
    "CompilationConfig",
    "CompilationMode",
    "DeviceConfig",
    "EngineArgs",
    "KVTransferConfig",
    "LoRAConfig",
    "ModelConfig",
    "ParallelConfig",
    "PoolerConfig",
    "SchedulerConfig",
    "StructuredOutputsConfig",
    "VllmConfig",
]
