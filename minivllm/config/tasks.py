"""The tasks that a model can support, and the error for a request that needs another."""

from __future__ import annotations

from collections.abc import Sequence

from minivllm.protocol.errors import RequestError

# By vLLM's names for the tasks: what each does, and the ways to ask for it.
_TASKS = {
    "generate": ("generate text", "/v1/chat/completions, /v1/completions, LLM.generate"),
    "transcription": ("transcribe speech", "/v1/audio/transcriptions, /v1/audio/translations"),
    "embed": ("embed texts", "/v1/embeddings, LLM.embed"),
    "classify": ("classify texts", "/classify, LLM.classify"),
    "score": ("score pairs of texts", "/score, /rerank, LLM.score"),
    "token_embed": ("embed each token", "/pooling, LLM.encode"),
    "token_classify": ("classify each token", "/pooling, LLM.encode"),
}


def require_task(supported: Sequence[str], *wanted: str) -> None:
    """Raises RequestError, unless the model supports one of the wanted tasks."""
    if any(task in supported for task in wanted):
        return
    able = "; ".join("{} ({})".format(*_TASKS[task]) for task in supported)
    remedy = ""
    if wanted[0] == "embed" and "generate" in supported:
        remedy = " To use it as an embedder, start it with --runner pooling."
    raise RequestError(f"This model cannot {_TASKS[wanted[0]][0]}. It can {able}.{remedy}", "model")
