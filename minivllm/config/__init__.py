"""Options and the frozen configs made from them. The names below are public."""

from minivllm.config.async_engine_args import AsyncEngineArgs as AsyncEngineArgs
from minivllm.config.compilation import CompilationConfig as CompilationConfig
from minivllm.config.compilation import CompilationMode as CompilationMode
from minivllm.config.compilation import CUDAGraphMode as CUDAGraphMode
from minivllm.config.engine_args import EngineArgs as EngineArgs
from minivllm.config.kv_transfer import KVTransferConfig as KVTransferConfig
from minivllm.config.model import ModelConfig as ModelConfig
from minivllm.config.options.json_keys import PoolerConfig as PoolerConfig
from minivllm.config.options.json_keys import StructuredOutputsConfig as StructuredOutputsConfig
from minivllm.config.parallel import ParallelConfig as ParallelConfig
from minivllm.config.resolved import CacheConfig as CacheConfig
from minivllm.config.resolved import DeviceConfig as DeviceConfig
from minivllm.config.resolved import LoRAConfig as LoRAConfig
from minivllm.config.resolved import SchedulerConfig as SchedulerConfig
from minivllm.config.resolved import VllmConfig as VllmConfig
