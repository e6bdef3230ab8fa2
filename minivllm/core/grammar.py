"""Grammars on llguidance: compiling them, and following one request's tokens through one."""

from __future__ import annotations

import copy
import functools
import os
from dataclasses import dataclass

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from minivllm.core.thinking import Phase, ThinkingMasks, ThinkingState, allow
from minivllm.protocol.core import Constraint, TokenTable

MAX_CACHED_GRAMMARS = 128
_SPECIAL = b"\xff"  # llguidance's mark for a token that is not text. UTF-8 has no such byte.
_LIMITS = LLParserLimits(verbose_errors=False)
_TRIAL_TOKENS = 8
_ROWS_PER_THREAD = 16


@dataclass
class _Vocabulary:
    tokens: list[bytes]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []  # llguidance never needs to tokenize, as our grammars say no_forcing


class GrammarCompiler:
    """llguidance gets an EOS of its own, one past the vocabulary, and never sees a real one.

    So which tokens end an output is ours to say, for each request.
    """

    def __init__(self, table: TokenTable) -> None:
        self.table, self.size = table, len(table.tokens)
        self.num_words = self.size // 32 + 1
        tokens = [b"" if token.startswith(_SPECIAL) else token for token in table.tokens]
        for token_id in table.special_ids:
            tokens[token_id] = _SPECIAL + tokens[token_id]
        tokens.append(_SPECIAL + b"<end of grammar>")
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Vocabulary(tokens, self.size)))
        self._compiled = functools.lru_cache(MAX_CACHED_GRAMMARS)(self._compile)
        self._thinking_masks = functools.lru_cache(8)(functools.partial(ThinkingMasks, table))
        self._pools = functools.cache(LLExecutor)  # by their number of threads

    def start(self, constraint: Constraint, stop_token_ids: list[int]) -> Cursor:
        """At the beginning of the output. Slow for a grammar that is not in the cache."""
        matcher = None if constraint.grammar is None else self._compiled(constraint.grammar)
        thinking = None
        if spec := constraint.thinking:
            thinking = ThinkingState(spec, self._thinking_masks(spec.start, spec.end))
        return Cursor(self.table, matcher, thinking, stop_token_ids)

    def compute_masks(self, cursors: list[Cursor]) -> tuple[bytearray, dict[int, str]]:
        """The bits of TokenMasks, with a row for each cursor, and the errors by row."""
        bits = bytearray(4 * self.num_words * len(cursors))
        masks = np.frombuffer(bits, np.int32).reshape(len(cursors), -1)
        live = [(c.matcher, row) for row, c in enumerate(cursors) if c.matcher is not None]
        if live:
            most = max(1, min(8, (os.cpu_count() or 1) // 2))
            pool = self._pools(most if len(live) > _ROWS_PER_THREAD else 1)
            fill_next_token_bitmask_par(pool, live, masks)  # without the GIL
        masks[:, -1] &= (1 << self.size % 32) - 1
        errors = {}
        for row, cursor in enumerate(cursors):
            if error := cursor.complete_mask(masks[row]):
                errors[row], masks[row] = error, 0
        return bits, errors

    def find_fault(self, grammar: str) -> str:
        """Compile it and walk a few tokens into it. Returns what went wrong, if anything did."""
        matcher = self._compile(grammar)
        if warnings := matcher.get_grammar_warnings():  # of what it would not enforce
            return warnings[0]
        for step in range(_TRIAL_TOKENS):
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            allowed = np.flatnonzero(np.unpackbits(bits, count=self.size, bitorder="little"))
            if _is_at_dead_end(matcher):
                return "" if step else "No text matches it"
            if matcher.is_error() or not len(allowed):
                return _error_of(matcher)
            matcher.consume_token(int(allowed[-1]))
        return ""

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)


class Cursor:
    """Where one output stands. It follows from the tokens alone, so it can always be rebuilt."""

    def __init__(
        self,
        table: TokenTable,
        start: LLMatcher | None,
        thinking: ThinkingState | None,
        stop_token_ids: list[int],
    ) -> None:
        self.num_tokens = 0  # of the output, that it has followed
        self._eos_ids = table.eos_ids
        self._enders = [*table.eos_ids, *(t for t in stop_token_ids if t < len(table.tokens))]
        self._start = start  # shared, and never advanced
        self.matcher = start and start.deep_copy()  # None while the grammar does not apply
        self._thinking = thinking
        self._is_complete = False  # EOS has come, and only ignore_eos keeps the request going
        if thinking is not None and thinking.phase is Phase.THINKING:
            self.matcher = None

    def fork(self) -> Cursor:
        """For another continuation of the same tokens."""
        other = copy.copy(self)
        other.matcher = self.matcher and self.matcher.deep_copy()
        other._thinking = copy.copy(self._thinking)
        return other

    def follow(self, token_ids: list[int]) -> None:
        self.num_tokens += len(token_ids)
        for token_id in token_ids:
            if token_id in self._eos_ids and self._start is not None:
                self.matcher, self._thinking, self._is_complete = None, None, True
            elif self._thinking is not None:
                self._follow_thinking(self._thinking, token_id)
            elif self.matcher is not None:
                self.matcher.consume_token(token_id)

    def _follow_thinking(self, thinking: ThinkingState, token_id: int) -> None:
        """Until the model has either opened its thinking or begun to answer, it may do both."""
        was_thinking = thinking.phase is Phase.THINKING
        thinking.follow(token_id)
        if was_thinking and thinking.phase is Phase.OVER:
            self.matcher = self._start and self._start.deep_copy()
        elif self.matcher is not None and (
            thinking.phase is Phase.THINKING or not self.matcher.try_consume_tokens([token_id])
        ):
            self.matcher = None
        if thinking.phase is Phase.OVER:
            self._thinking = None

    @property
    def allows_all(self) -> bool:
        return self._start is None and not (self._thinking and self._thinking.is_over_budget)

    def complete_mask(self, mask: NDArray[np.int32]) -> str | None:
        """Add what is not the grammar's to decide. Returns why, if the output cannot go on."""
        matcher = self.matcher
        if matcher is not None and _is_at_dead_end(matcher):
            return "The output has reached a point from which its grammar cannot be completed."
        if matcher is not None and matcher.is_error():
            return f"The structured output cannot be enforced here. {_error_of(matcher)[:300]}"
        if self._is_complete or (matcher is not None and matcher.is_accepting()):
            allow(mask, self._enders)
        if self._thinking is not None:
            self._thinking.add_to_mask(mask)
        return None


def _is_at_dead_end(matcher: LLMatcher) -> bool:
    """After its mask was computed."""
    return matcher.is_error() and matcher.get_error().startswith("NoExtension")


def _error_of(matcher: LLMatcher) -> str:
    return matcher.get_error().removesuffix("\n<non-verbose/>")
