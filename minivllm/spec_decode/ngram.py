"""NgramProposer: guesses that the text goes on as it did where its last few tokens stood before."""

from __future__ import annotations

from minivllm.protocol.step import AdmittedRequest
from minivllm.spec_decode.proposer import Draft, Proposer

MAX_PLACES = 64  # that one search looks at
MAX_NEW_TOKENS = 4096  # that one search indexes first, so a long prompt stalls nobody
SURE_LENGTH = 20  # a match that is longer still says no more


class NgramProposer(Proposer):
    def initialize(self) -> None:
        self._indices: dict[int, NgramIndex] = {}  # by slot

    def admit(self, admitted: AdmittedRequest) -> None:
        config = self.config
        self._indices[admitted.slot] = NgramIndex(
            config.prompt_lookup_min, config.prompt_lookup_max
        )

    def release(self, slot: int) -> None:
        self._indices.pop(slot, None)

    def extend(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            start, matched = self._indices[draft.slot].find(draft.context)
            # It may run on into the draft itself, where the text repeats with a short period.
            while matched and (count := len(draft.token_ids)) < draft.room:
                draft.add(draft[start + count], (matched + count) / (matched + count + 2))


class NgramIndex:
    """Chains together the places of each shortest n-gram, the latest first, as deflate does."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._latest: dict[int, int] = {}  # by an n-gram's hash, where it last ended
        self._previous = [0] * shortest  # by where an n-gram ends, where it did before, or 0
        self._distance = 0  # back to the last match

    def find(self, tokens: list[int]) -> tuple[int, int]:
        """Where the longest match of the last tokens ends, and its length, which is 0 for none.

        `tokens` may only have grown since the last call. Among equals, a passage that is being
        copied is followed on, and otherwise the latest wins.
        """
        for end in range(len(self._previous), len(tokens) + 1)[:MAX_NEW_TOKENS]:
            key = hash(tuple(tokens[end - self._shortest : end]))
            self._previous.append(self._latest.get(key, 0))
            self._latest[key] = end
        if len(self._previous) <= len(tokens):
            return 0, 0
        best = len(tokens) - self._distance if self._distance else 0
        length, place = _matched(tokens, best, self._longest), self._previous[len(tokens)]
        for _ in range(MAX_PLACES):
            if not place or length == self._longest:
                break
            if (found := _matched(tokens, place, self._longest)) > length:
                best, length = place, found
            place = self._previous[place]
        if length < self._shortest:
            return 0, 0
        self._distance = len(tokens) - best
        return best, _matched(tokens, best, max(SURE_LENGTH, length))


def _matched(tokens: list[int], end: int, most: int) -> int:
    length, most = 0, min(most, end)
    while length < most and tokens[end - 1 - length] == tokens[-1 - length]:
        length += 1
    return length
