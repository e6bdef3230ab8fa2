"""Scoring: a cross-encoder's score for pairs of texts, or the cosine of their embeddings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from minivllm.config import ModelConfig
from minivllm.engine.pooling_inputs import Pair
from minivllm.engine.pooling_outputs import (
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from minivllm.protocol.errors import RequestError


class Scoring:
    """Run `prompts` under `task`, and give their outputs to `results`."""

    def __init__(
        self,
        config: ModelConfig,
        queries: list[str],
        documents: list[str],
        chat_template: str | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> None:
        """The template formats a cross-encoder's pairs. An embedding model sees each text alone."""
        config.require_task("score")
        if not documents or len(queries) not in (1, len(documents)):
            raise RequestError(
                f"There are {len(queries)} queries and {len(documents)} documents. Give at least "
                "one document, and one query for all of them, or one for each.",
                "documents",
            )
        self._num_queries = len(queries)
        self.task = "embed" if "embed" in config.supported_tasks else "classify"
        self.prompts: list[Any] = queries + documents
        self.uses_template = self.task == "classify" and chat_template is not None
        if self.task == "classify":
            self.prompts = [
                Pair(queries[index % len(queries)], document, chat_template, template_variables)
                for index, document in enumerate(documents)
            ]

    def results(
        self, outputs: list[PoolingRequestOutput[PoolingOutput]]
    ) -> list[ScoringRequestOutput]:
        if self.task == "classify":
            return [
                ScoringRequestOutput.of(o, ScoringOutput(o.outputs.array.item())) for o in outputs
            ]
        results = []
        for index, document in enumerate(outputs[self._num_queries :]):
            query = outputs[index % self._num_queries]
            a, b = (each.outputs.array.astype(np.float64) for each in (query, document))
            cosine = (a * b).sum() / max(np.sqrt((a * a).sum() * (b * b).sum()), 1e-24)
            result = ScoringRequestOutput.of(document, ScoringOutput(float(cosine)))
            result.prompt_token_ids = query.prompt_token_ids + document.prompt_token_ids
            results.append(result)
        return results
