"""Where a prompt leaves a model's thinking. The grammar and the parser must agree on that."""

from __future__ import annotations

from typing import Literal

from minivllm.config.reasoning import Markers
from minivllm.engine.text.tokenizer import Vocabulary


def thinking_state(
    vocabulary: Vocabulary, prompt_token_ids: list[int], markers: Markers
) -> Literal["not begun", "open", "over"]:
    """Only the model's own turn counts: a user may quote the markers."""
    (start, end), first = markers, len(prompt_token_ids)
    while first:
        name = vocabulary.added_tokens.get(prompt_token_ids[first - 1], "").strip()
        if name and name not in start and name not in end:
            break
        first -= 1
    turn = vocabulary.backend.decode(prompt_token_ids[first:], False)
    if turn.rfind(end) > turn.rfind(start):
        return "over"
    return "open" if start in turn else "not begun"
