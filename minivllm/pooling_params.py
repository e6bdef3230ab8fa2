"""vLLM's import path for PoolingParams. The name is public."""

from minivllm.protocol.pooling import PoolingParams as PoolingParams
