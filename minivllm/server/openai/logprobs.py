"""LogprobWriter: the engine's logprobs in the three shapes that replies give them.

Long lists come as iterators, for lazy_json.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minivllm.config.options.server_args import ServerArgs
from minivllm.engine.async_llm import AsyncLLM
from minivllm.protocol.outputs import Logprob
from minivllm.server.fields import GenerationBody
from minivllm.server.http.lazy_json import lazy_if_long

Position = dict[int, Logprob]  # the token that stands there, then the likeliest
LOWEST = -9999.0  # stands for -inf, which JSON lacks


class LogprobWriter:
    def __init__(self, engine: AsyncLLM, args: ServerArgs, body: GenerationBody) -> None:
        self.renderer = engine.renderer
        self.has_text = engine.tokenizer is not None
        asked = body.return_tokens_as_token_ids
        self.as_ids = args.return_tokens_as_token_ids if asked is None else asked

    def for_chat(self, ids: Sequence[int], positions: Sequence[Position], top: int) -> Any:
        """Each token with its `top` likeliest rivals; -1 is all."""

        def entry(token: int, position: Position) -> dict[str, Any]:
            best = _best_first(position)[: top if top >= 0 else None]
            rivals = [self._chat_entry(*rival) for rival in best]
            return self._chat_entry(token, position[token]) | {"top_logprobs": rivals}

        return {"content": lazy_if_long(map(entry, ids, positions), len(ids))}

    def for_completion(
        self, ids: Sequence[int], parts: list[Sequence[Position | None]], offset: int
    ) -> tuple[dict[str, Iterable[Any]], int]:
        """Four parallel lists, and the offset of the next token.

        `parts` hold the tokens' positions, end to end. The first token of a prompt has no logprob.
        """

        def column(write: Callable[[int, Any], Any]) -> Iterable[Any]:
            return lazy_if_long(map(write, ids, itertools.chain(*parts)), len(ids))

        *offsets, end = itertools.accumulate(map(self.length, ids), initial=offset)
        return {
            "tokens": column(lambda token, here: self._text(token, here and here[token])),
            "token_logprobs": column(lambda token, here: here and _finite(here[token])),
            "top_logprobs": column(lambda _, here: here and self._by_text(here)),
            "text_offset": offsets,
        }, end

    def length(self, token: int) -> int:
        """The characters that begin in the token. One may span several tokens."""
        spelled = self.renderer.token_bytes(token) if self.has_text else b""
        return sum(byte & 0xC0 != 0x80 for byte in spelled)

    def for_prompt(self, positions: Sequence[Position | None] | None) -> Any:
        """vLLM's own shape, keyed by token id."""
        if positions is None:
            return None
        entries: Iterable[Any] = (
            position
            and {
                token: {"logprob": _finite(e), "rank": e.rank, "decoded_token": e.decoded_token}
                for token, e in position.items()
            }
            for position in positions
        )
        return lazy_if_long(entries, len(positions))

    def _by_text(self, position: Position) -> dict[str, float]:
        # Different tokens can read alike. The likeliest keeps the key, or the maximum is lost.
        by_text: dict[str, float] = {}
        for token, entry in _best_first(position):
            by_text.setdefault(self._text(token, entry), _finite(entry))
        return by_text

    def _chat_entry(self, token: int, entry: Logprob) -> dict[str, Any]:
        raw = list(self.renderer.token_bytes(token)) if self.has_text else None
        return {"token": self._text(token, entry), "logprob": _finite(entry), "bytes": raw}

    def _text(self, token: int, entry: Logprob | None) -> str:
        if self.as_ids or not self.has_text:
            return f"token_id:{token}"
        if entry is not None and entry.decoded_token is not None:
            return entry.decoded_token
        return self.renderer.token_bytes(token).decode(errors="replace")


def _best_first(position: Position) -> list[tuple[int, Logprob]]:
    return sorted(position.items(), key=lambda item: -item[1].logprob)


def _finite(entry: Logprob) -> float:
    return max(LOWEST, entry.logprob)
