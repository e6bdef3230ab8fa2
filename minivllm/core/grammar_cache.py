"""GrammarCache: keeps compiled grammars within a budget of bytes.

llguidance does not report its memory, so sizes are upper estimates. A compiled grammar also grows
while it is used: all copies of a matcher share one lexer, which builds its states on demand.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from llguidance import LLMatcher

MAX_BYTES = 2**27
# Measured at worst: 170 bytes for each character of a grammar, 1 MB for a short regex with Unicode
# classes, and 250 MB of lexer states for each second spent on masks.
_BYTES_PER_CHAR, _BASE_BYTES, _BYTES_PER_SECOND = 200, 2**21, 2**28


@dataclass(slots=True)
class _Entry:
    matcher: LLMatcher
    num_bytes: int


class GrammarCache:
    """A thread-safe LRU cache. Eviction is safe, as each request holds its own matcher."""

    def __init__(self, compile_grammar: Callable[[str], LLMatcher]) -> None:
        self._compile = compile_grammar
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # grammars, in LRU order
        self._lock = threading.Lock()

    def get(self, grammar: str) -> LLMatcher:
        """The matcher at the grammar's start. It is shared, so copy it before advancing it."""
        entry = self._entries.get(grammar)
        if entry is None:
            # Cap an entry's size so that any grammar fits, or each of n choices would recompile it.
            size = min(_BASE_BYTES + _BYTES_PER_CHAR * len(grammar), MAX_BYTES * 3 // 4)
            entry = _Entry(self._compile(grammar), size)
        with self._lock:
            self._entries[grammar] = entry
            self._entries.move_to_end(grammar)
            self._evict()
        return entry.matcher

    def note_use(self, matchers: Iterable[LLMatcher | None], seconds: float) -> None:
        """Charge each of these grammars for the lexer growth of all `seconds` spent on masks."""
        used = set(map(id, matchers))
        with self._lock:
            for entry in self._entries.values():
                if id(entry.matcher) in used:
                    entry.num_bytes += int(seconds * _BYTES_PER_SECOND)
            self._evict()

    def discard(self, matcher: LLMatcher | None) -> None:
        with self._lock:
            for grammar in [g for g, entry in self._entries.items() if entry.matcher is matcher]:
                del self._entries[grammar]

    def _evict(self) -> None:
        size = sum(entry.num_bytes for entry in self._entries.values())
        while size > MAX_BYTES:
            size -= self._entries.popitem(last=False)[1].num_bytes
