"""NgramProposer (prompt lookup): drafts what followed an earlier match of the last few tokens."""

from __future__ import annotations

from minivllm.protocol.step import AdmittedRequest
from minivllm.spec_decode.proposer import Draft, Proposer

MAX_CANDIDATES = 64  # the most earlier occurrences of an n-gram that one search compares
MAX_NEW_TOKENS = 4096  # a search indexes at most this many tokens, so long prompts do not stall
CONFIDENT_LENGTH = 20  # a match longer than this does not raise the confidence further


class NgramProposer(Proposer):
    def initialize(self) -> None:
        self._indices: dict[int, NgramIndex] = {}  # slot -> the request's n-gram index

    def admit(self, admitted: AdmittedRequest) -> None:
        shortest, longest = self.config.prompt_lookup_min, self.config.prompt_lookup_max
        self._indices[admitted.slot] = NgramIndex(shortest, longest)

    def release(self, slot: int) -> None:
        self._indices.pop(slot, None)

    def extend(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            start, matched = self._indices[draft.slot].find(draft.context)
            # The copied continuation may run into the draft itself, if the text has a short period.
            while matched and (count := len(draft.token_ids)) < draft.room:
                draft.add(draft[start + count], (matched + count) / (matched + count + 2))


class NgramIndex:
    """A hash chain, as in deflate: links each shortest n-gram's occurrences, latest first."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._latest: dict[int, int] = {}  # n-gram hash -> end of its latest occurrence
        self._previous = [0] * shortest  # end position -> end of the previous occurrence, or 0
        self._distance = 0  # the distance from the end of the tokens back to the last match

    def find(self, tokens: list[int]) -> tuple[int, int]:
        """The end and length of the longest earlier match of the last tokens; length 0 if none.

        `tokens` may only have grown since the last call. On a tie, the continuation of the previous
        match wins, and otherwise the latest occurrence.
        """
        for end in range(len(self._previous), len(tokens) + 1)[:MAX_NEW_TOKENS]:
            key = hash(tuple(tokens[end - self._shortest : end]))
            self._previous.append(self._latest.get(key, 0))
            self._latest[key] = end
        if len(self._previous) <= len(tokens):
            return 0, 0
        best = len(tokens) - self._distance if self._distance else 0
        length, place = _matched(tokens, best, self._longest), self._previous[len(tokens)]
        for _ in range(MAX_CANDIDATES):
            if not place or length == self._longest:
                break
            if (found := _matched(tokens, place, self._longest)) > length:
                best, length = place, found
            place = self._previous[place]
        if length < self._shortest:
            return 0, 0
        self._distance = len(tokens) - best
        return best, _matched(tokens, best, max(CONFIDENT_LENGTH, length))


def _matched(tokens: list[int], end: int, most: int) -> int:
    length, most = 0, min(most, end)
    while length < most and tokens[end - 1 - length] == tokens[-1 - length]:
        length += 1
    return length
