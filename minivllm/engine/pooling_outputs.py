"""What a request to embed, classify or score returns, under vLLM's names. The names are public."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

_Output = TypeVar("_Output")


class PoolingOutput:
    """A vector in float32, or one for each token: `data` for torch, `array` for NumPy. Public."""

    def __init__(self, data: Any) -> None:
        self.array = np.asarray(data, np.float32)

    @functools.cached_property
    def data(self) -> Tensor:
        import torch  # torch is imported late, since the API server never imports it

        return torch.tensor(self.array)

    def __repr__(self) -> str:
        return f"PoolingOutput(data={self.array})"


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[_Output]):
    """A request's one output. Public."""

    request_id: str
    outputs: _Output
    prompt_token_ids: list[int]  # the prompt's token ids after truncation
    num_cached_tokens: int = 0
    finished: bool = True
    error: str | None = None  # only LLMEngine.step returns a failed request, with empty `outputs`

    def checked(self) -> PoolingRequestOutput[_Output]:
        if self.error:
            raise RuntimeError(f"Request {self.request_id} has no result. {self.error}")
        return self

    @classmethod
    def of(cls, base: PoolingRequestOutput[Any], outputs: _Output) -> Any:
        return cls(base.request_id, outputs, base.prompt_token_ids, base.num_cached_tokens)


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    pass


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    pass


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    pass
