"""EncoderBudget: the Resource that limits a step's vision encoder work, and tracks its cache."""

from __future__ import annotations

from collections import OrderedDict

from minivllm.core.request import Request
from minivllm.core.resource import LATER, Resource
from minivllm.protocol.media import CACHE_TOKENS, MediaItem, overlapping
from minivllm.protocol.step import SchedulerOutput


class EncoderBudget(Resource):
    """A media item is encoded in the first step that reaches it, so a prefix hit skips that too.

    A step's first item always fits, whatever it costs. Without `may_split`, so do all items of
    that request. Items with no tokens in the prompt, such as Whisper's audio, are not counted.

    A chunk never ends inside a bidirectional item, which waits for a step with room for it. A chunk
    may start inside one: the cached blocks were computed from the whole item, and keyed by it.
    """

    def __init__(self, budget: int, *, may_split: bool) -> None:
        self._budget, self._may_split = budget, may_split
        self._spent = 0  # encoder tokens spent in the step that is being scheduled
        self._cached: OrderedDict[bytes, int] = OrderedDict()  # an LRU of media item lengths
        self._midway: dict[Request, bytes] = {}  # the media item that a prefill chunk cut in two

    def fit(self, request: Request, num_new_tokens: int) -> int:
        if not request.spec.media or not num_new_tokens:
            return num_new_tokens
        start = request.num_computed_tokens
        for item in self._reached(request, num_new_tokens)[-1:]:
            if item.is_bidirectional and item.end > start + num_new_tokens:
                if item.start <= start:
                    return LATER
                num_new_tokens = item.start - start
        spent, seen = self._spent, set()
        for item in self._reached(request, num_new_tokens):
            if item.digest in self._cached or item.digest in seen:
                continue
            if (spent if self._may_split else self._spent) and spent + item.cost > self._budget:
                return max(0, item.start - start) or LATER
            spent += item.cost
            seen.add(item.digest)
        return num_new_tokens

    def acquire(self, request: Request, num_new_tokens: int, step: SchedulerOutput) -> int:
        media, end = request.spec.media, request.num_computed_tokens + num_new_tokens
        if not media:
            return request.max_num_tokens
        self._midway.pop(request, None)
        for item in self._reached(request, num_new_tokens):
            if item.digest not in self._cached:
                step.to_encode.append((request.slot, media.index(item)))
                self._spent += item.cost
            self._cached[item.digest] = item.length
            self._cached.move_to_end(item.digest)
            if item.end > end:
                self._midway[request] = item.digest
        return end if end < media[-1].end else request.max_num_tokens

    def release(self, request: Request, step: SchedulerOutput) -> None:
        self._midway.pop(request, None)

    def end_step(self, step: SchedulerOutput) -> None:
        self._spent = 0
        if not step.to_encode:
            return
        in_use = set(self._midway.values())
        idle = [digest for digest in self._cached if digest not in in_use]
        size = sum(self._cached[digest] for digest in idle)
        for digest in idle:
            if size <= CACHE_TOKENS:
                break
            size -= self._cached.pop(digest)
        step.kept_encodings = list(self._cached)

    def invalidate(self, request: Request) -> None:
        for item in request.spec.media:
            self._cached.pop(item.digest, None)

    def reset(self) -> None:
        self._cached.clear()

    def _reached(self, request: Request, num_new_tokens: int) -> list[MediaItem]:
        media, start = request.spec.media, request.num_computed_tokens
        return [item for item in overlapping(media, start, start + num_new_tokens) if item.cost]
