"""The prompts that `verify` compares on."""

from __future__ import annotations

import random
from typing import Any

_TEXT = """\
The lighthouse keeper climbed the stairs every evening at dusk. He trimmed the wick, wiped the \
salt from the glass and wrote the weather in a book that nobody read. In 1912 a storm took the \
roof from his cottage, and he slept for a month beside the lamp. His daughter, Ingrid, rowed out \
on Sundays with bread, lamp oil and the newspapers of the week before.

Water boils at a lower temperature on a mountain, because the air presses on it less. At 3,000 \
metres it boils at about 90 degrees, so potatoes take longer to cook. A pressure cooker does the \
opposite: it traps the steam, and the water inside reaches 120 degrees.

def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2 == 1:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2

Le marché ouvre le samedi matin, et les pêcheurs y vendent ce qu'ils ont pris pendant la nuit.

Question: A train leaves at 9:40 and arrives at 12:15. How long is the journey?
Answer: The journey takes 2 hours and 35 minutes.

Question: In which year did the keeper lose his roof, and who brought him bread on Sundays?
Answer: He lost it in the storm of 1912, and his daughter Ingrid rowed out with the bread. He \
still climbed the stairs every evening at dusk, and wrote the weather in a book that nobody read.
"""


def make_prompts(tokenizer: Any, vocab_size: int, text: str | None, length: int) -> list[list[int]]:
    """One long prompt and two short ones, so that steps mix prefill and decode."""
    rng, text = random.Random(0), text if text and text.strip() else _TEXT
    if tokenizer is None:
        ids = [rng.randrange(vocab_size) for _ in range(length)]
    else:
        words = text.split()
        while len(ids := tokenizer.encode(text)) < length:
            text += " " + " ".join(rng.choices(words, k=length))
    return [ids[: max(2, count)] for count in (length, length // 8, length // 32)]
