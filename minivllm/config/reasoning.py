"""The markers around a model's reasoning, for each name that --reasoning-parser takes."""

from __future__ import annotations

from minivllm.protocol.errors import ConfigError

Markers = tuple[str, str]
_THINK = ("<think>", "</think>")
_PARSERS: dict[str, Markers | None] = {
    **dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "olmo3"), _THINK),
    "mistral": ("[THINK]", "[/THINK]"),
    "seed_oss": ("<seed:think>", "</seed:think>"),
    "none": None,
}
KNOWN_MARKERS = tuple(dict.fromkeys(filter(None, _PARSERS.values())))


def reasoning_markers(parser: str | None) -> Markers | None:
    if not parser:
        return None
    if parser not in _PARSERS:
        raise ConfigError(
            f"--reasoning-parser must be one of {', '.join(_PARSERS)}, got {parser!r}. "
            "Or leave it out, and the chat template decides."
        )
    return _PARSERS[parser]
