"""vLLM's classes, methods and keywords whose features minivllm lacks, each refused by name.

The classes can be imported, so that a script which only mentions one still runs.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from minivllm.protocol.errors import RequestError
from minivllm.protocol.sampling_params import SamplingParams

_KEYWORDS = {
    "prompt_adapter_request": "prompt adapters",
    "guided_options_request": "structured output outside SamplingParams",
    "mm_processor_kwargs": "this keyword outside a prompt and LLM.chat",
    "trace_headers": "tracing outside AsyncLLM",
    "data_parallel_rank": "data parallelism",
    "tokenization_kwargs": "tokenizer options",
}


def refuse_keywords(given: Mapping[str, Any], known: Iterable[str]) -> None:
    """Answer the keywords that a method has no parameter for. vLLM's are fine while unset."""
    for name, value in given.items():
        if name in SamplingParams.__dataclass_fields__:
            raise TypeError(f"Unknown keyword {name!r}. Pass SamplingParams({name}=...).")
        if name not in _KEYWORDS:
            raise TypeError(f"Unknown keyword {name!r}.{did_you_mean(name, [*known, *_KEYWORDS])}")
        # vLLM takes a list with one entry per prompt, too.
        if any(v not in (None, {}) for v in (value if isinstance(value, list) else [value])):
            raise RequestError(
                f"minivllm does not support {_KEYWORDS[name]} yet. Leave {name} out.", name
            )


def did_you_mean(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


class AbsentMethod:
    """Stands in a class body for a method, and raises when it is called."""

    def __init__(self, feature: str) -> None:
        self._feature = feature

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"{owner.__name__}.{name}"

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"minivllm does not support {self._feature} yet, so {self._name} cannot be used."
        )


def _absent_class(name: str, feature: str, *methods: str) -> Any:
    refuse = AbsentMethod(feature)
    refuse._name = name

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        refuse()

    return type(name, (), {"__init__": __init__} | {m: AbsentMethod(feature) for m in methods})


PoolingParams = _absent_class("PoolingParams", "pooling models")
PoolingOutput = _absent_class("PoolingOutput", "pooling models")
PoolingRequestOutput = _absent_class("PoolingRequestOutput", "pooling models")
EmbeddingOutput = _absent_class("EmbeddingOutput", "pooling models")
EmbeddingRequestOutput = _absent_class("EmbeddingRequestOutput", "pooling models")
ClassificationOutput = _absent_class("ClassificationOutput", "pooling models")
ClassificationRequestOutput = _absent_class("ClassificationRequestOutput", "pooling models")
ScoringOutput = _absent_class("ScoringOutput", "pooling models")
ScoringRequestOutput = _absent_class("ScoringRequestOutput", "pooling models")
