"""LogprobWriter: the engine's logprobs in the three shapes that replies give them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minivllm.config.server_args import ServerArgs
from minivllm.engine.async_llm import AsyncLLM
from minivllm.entrypoints.openai.fields import GenerationBody
from minivllm.protocol.outputs import Logprob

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
        content = []
        for token, position in zip(ids, positions, strict=True):
            best = _best_first(position)[: top if top >= 0 else None]
            rivals = [self._chat_entry(*rival) for rival in best]
            content.append(self._chat_entry(token, position[token]) | {"top_logprobs": rivals})
        return {"content": content}

    def for_completion(
        self, ids: Sequence[int], positions: Sequence[Position | None], offset: int
    ) -> dict[str, list[Any]]:
        """Four parallel lists. The first token of a prompt has no logprob."""
        tokens, logprobs, tops, offsets = [], [], [], []
        for token, position in zip(ids, positions, strict=True):
            tokens.append(self._text(token, position[token] if position else None))
            logprobs.append(_finite(position[token]) if position else None)
            tops.append(self._by_text(position) if position else None)
            offsets.append(offset)
            offset += self.length(token)
        return {
            "tokens": tokens,
            "token_logprobs": logprobs,
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def length(self, token: int) -> int:
        """The characters that begin in the token. One may span several tokens."""
        spelled = self.renderer.token_bytes(token) if self.has_text else b""
        return sum(byte & 0xC0 != 0x80 for byte in spelled)

    def for_prompt(self, positions: Sequence[Position | None] | None) -> Any:
        """vLLM's own shape, keyed by token id."""
        if positions is None:
            return None
        return [
            position
            and {
                token: {"logprob": _finite(e), "rank": e.rank, "decoded_token": e.decoded_token}
                for token, e in position.items()
            }
            for position in positions
        ]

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
