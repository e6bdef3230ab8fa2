"""Turns the core's compact logprobs into the dicts that users get."""

from __future__ import annotations

from minivllm.engine.tokenizer import Vocabulary
from minivllm.protocol.core import TokenLogprobs
from minivllm.protocol.outputs import Logprob


def logprob_dict(position: TokenLogprobs, vocabulary: Vocabulary | None) -> dict[int, Logprob]:
    """The token that stands there, then the likeliest. It is listed once if it is among them."""
    entries: dict[int, Logprob] = {}
    for rank, (token, value) in enumerate(zip(position.token_ids, position.logprobs, strict=True)):
        if token not in entries:
            text = None if vocabulary is None else vocabulary.spell(token).text
            entries[token] = Logprob(value, rank or position.rank, text)
    return entries
