"""Structured output with llguidance: compiles grammars, and tracks each request's state in one."""

from __future__ import annotations

import copy
import functools
import os
import time
from dataclasses import dataclass

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from minivllm.core.grammar_cache import GrammarCache
from minivllm.core.thinking import Phase, ThinkingMasks, ThinkingState, allow
from minivllm.protocol.core import Constraint, TokenTable

_SPECIAL = b"\xff"  # llguidance's prefix for special tokens. This byte never occurs in UTF-8.
_LIMITS = LLParserLimits(verbose_errors=False)
# `validate` tests a grammar on a few tokens, and on more while masks are slow: in an ambiguous
# grammar each mask takes longer than the last, and every request waits for the step's masks.
_TRIAL_TOKENS, _MAX_TRIAL_TOKENS = 8, 64
_SLOW_MASK_SECONDS, _MAX_MASK_SECONDS = 0.001, 0.1
_SIMPLIFY = "Make it simpler: let each text match in one way only, and repeat inside terminals"
_ROWS_PER_THREAD = 16


@dataclass
class _Vocabulary:
    tokens: list[bytes]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []  # llguidance never tokenizes, because all grammars here set no_forcing


class GrammarCompiler:
    """Compiles grammars and computes their logit masks, for one vocabulary.

    llguidance is given a dummy EOS id, one past the vocabulary, and never sees a real one. That
    lets each request choose its own EOS and stop tokens.
    """

    def __init__(self, table: TokenTable) -> None:
        self.table, self.size = table, len(table.tokens)
        self.num_words = self.size // 32 + 1
        tokens = [b"" if token.startswith(_SPECIAL) else token for token in table.tokens]
        for token_id in table.special_ids:
            tokens[token_id] = _SPECIAL + tokens[token_id]
        tokens.append(_SPECIAL + b"<end of grammar>")
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Vocabulary(tokens, self.size)))
        self._cache = GrammarCache(self._compile)
        self._thinking_masks = functools.lru_cache(8)(functools.partial(ThinkingMasks, table))
        self._pools = functools.cache(LLExecutor)  # one thread pool for each thread count

    def start(self, constraint: Constraint, stop_token_ids: list[int]) -> GrammarCursor:
        """A cursor at the start of the output. Slow for a grammar that is not cached."""
        matcher = None if constraint.grammar is None else self._cache.get(constraint.grammar)
        thinking = None
        if spec := constraint.thinking:
            thinking = ThinkingState(spec, self._thinking_masks(spec.start, spec.end))
        return GrammarCursor(self.table, matcher, thinking, stop_token_ids)

    def compute_masks(self, cursors: list[GrammarCursor]) -> tuple[bytearray, dict[int, str]]:
        """The bits of TokenMasks, with a row for each cursor, and the errors by row."""
        bits = bytearray(4 * self.num_words * len(cursors))
        masks = np.frombuffer(bits, np.int32).reshape(len(cursors), -1)
        live = [(c.matcher, row) for row, c in enumerate(cursors) if c.matcher is not None]
        if live:
            most = max(1, min(8, (os.cpu_count() or 1) // 2))
            threads, began = most if len(live) > _ROWS_PER_THREAD else 1, time.monotonic()
            fill_next_token_bitmask_par(self._pools(threads), live, masks)  # Rust releases the GIL
            self._cache.note_use((c.start for c in cursors), threads * (time.monotonic() - began))
        masks[:, -1] &= (1 << self.size % 32) - 1
        errors = {}
        for row, cursor in enumerate(cursors):
            if error := cursor.complete_mask(masks[row]):
                errors[row], masks[row] = error, 0
                if "lexer" in error:  # a shared lexer at its state limit would fail later requests
                    self._cache.discard(cursor.start)
        return bits, errors

    def validate(self, grammar: str) -> str:
        """Compile the grammar and test it on a few tokens. Returns an error message, or ''."""
        matcher = self._compile(grammar)
        if warnings := matcher.get_grammar_warnings():  # a warning means an unenforced feature
            return warnings[0]
        for step in range(_MAX_TRIAL_TOKENS):
            began = time.thread_time()
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            seconds = time.thread_time() - began
            allowed = np.flatnonzero(np.unpackbits(bits, count=self.size, bitorder="little"))
            if _is_at_dead_end(matcher):
                return "" if step else "No text matches it"
            if matcher.is_error() or not len(allowed):
                # An error deep into the trial's arbitrary tokens says little about real outputs.
                return _error_of(matcher) if step < _TRIAL_TOKENS else ""
            if step >= _TRIAL_TOKENS and seconds > _MAX_MASK_SECONDS:
                return f"It is so ambiguous that each token takes longer to check. {_SIMPLIFY}"
            if step >= _TRIAL_TOKENS and seconds < _SLOW_MASK_SECONDS:
                break
            matcher.consume_token(int(allowed[-1]))
        return ""

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)


class GrammarCursor:
    """One request's grammar state. It depends only on the tokens, so it can always be rebuilt."""

    def __init__(
        self,
        table: TokenTable,
        start: LLMatcher | None,
        thinking: ThinkingState | None,
        stop_token_ids: list[int],
    ) -> None:
        self.num_tokens = 0  # the number of output tokens that the grammar has consumed
        self._eos_ids = table.eos_ids
        self._stop_ids = [*table.eos_ids, *(t for t in stop_token_ids if t < len(table.tokens))]
        self.start = start  # requests share the grammar's start matcher, so it is never advanced
        self._matcher = start
        self._thinking = thinking
        self._is_complete = False  # EOS was sampled, and only ignore_eos keeps the request going
        if thinking is not None and thinking.phase is Phase.THINKING:
            self._matcher = None

    @property
    def matcher(self) -> LLMatcher | None:
        """This request's own matcher, or None while the grammar does not apply.

        It is copied lazily: a copy is as large as the grammar, and waiting requests need none.
        """
        if self._matcher is not None and self._matcher is self.start:
            self._matcher = self._matcher.deep_copy()
        return self._matcher

    def fork(self) -> GrammarCursor:
        """An independent copy, for another continuation of the same tokens."""
        other = copy.copy(self)
        other._matcher = self.matcher and self.matcher.deep_copy()
        other._thinking = copy.copy(self._thinking)
        return other

    def follow(self, token_ids: list[int]) -> None:
        self.num_tokens += len(token_ids)
        for token_id in token_ids:
            if token_id in self._eos_ids and self.start is not None:
                self._matcher, self._thinking, self._is_complete = None, None, True
            elif self._thinking is not None:
                self._follow_thinking(self._thinking, token_id)
            elif self.matcher is not None:
                self.matcher.consume_token(token_id)

    def _follow_thinking(self, thinking: ThinkingState, token_id: int) -> None:
        """Track both the start marker and the grammar until the output rules one of them out."""
        was_thinking = thinking.phase is Phase.THINKING
        thinking.follow(token_id)
        if was_thinking and thinking.phase is Phase.OVER:
            self._matcher = self.start
        elif self.matcher is not None and (
            thinking.phase is Phase.THINKING or not self.matcher.try_consume_tokens([token_id])
        ):
            self._matcher = None
        if thinking.phase is Phase.OVER:
            self._thinking = None

    @property
    def allows_all(self) -> bool:
        return self.start is None and not (self._thinking and self._thinking.is_over_budget)

    def complete_mask(self, mask: NDArray[np.int32]) -> str | None:
        """Add EOS, stop and thinking tokens to the mask. Returns an error at a dead end."""
        matcher = self.matcher
        if matcher is not None and _is_at_dead_end(matcher):
            return (
                "The output has reached a point from which its grammar cannot be completed. "
                "Give each rule a way to end."
            )
        if matcher is not None and matcher.is_error():
            cause = _error_of(matcher)[:300]
            return f"The grammar is too complex to follow any further ({cause}). {_SIMPLIFY}."
        if self._is_complete or (matcher is not None and matcher.is_accepting()):
            allow(mask, self._stop_ids)
        if self._thinking is not None:
            self._thinking.add_to_mask(mask)
        return None


def _is_at_dead_end(matcher: LLMatcher) -> bool:
    """Whether no token can continue the match. Valid only after computing the mask."""
    return matcher.is_error() and matcher.get_error().startswith("NoExtension")


def _error_of(matcher: LLMatcher) -> str:
    return matcher.get_error().removesuffix("\n<non-verbose/>")
