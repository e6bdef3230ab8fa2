"""vLLM's import path for the output classes. The names are public."""

from minivllm.engine.pooling_outputs import ClassificationOutput as ClassificationOutput
from minivllm.engine.pooling_outputs import (
    ClassificationRequestOutput as ClassificationRequestOutput,
)
from minivllm.engine.pooling_outputs import EmbeddingOutput as EmbeddingOutput
from minivllm.engine.pooling_outputs import EmbeddingRequestOutput as EmbeddingRequestOutput
from minivllm.engine.pooling_outputs import PoolingOutput as PoolingOutput
from minivllm.engine.pooling_outputs import PoolingRequestOutput as PoolingRequestOutput
from minivllm.engine.pooling_outputs import ScoringOutput as ScoringOutput
from minivllm.engine.pooling_outputs import ScoringRequestOutput as ScoringRequestOutput
from minivllm.protocol.outputs import CompletionOutput as CompletionOutput
from minivllm.protocol.outputs import RequestOutput as RequestOutput
