"""MediaItem: a piece of a prompt that is not text, as it crosses to the core and the workers."""

from __future__ import annotations

import bisect
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

CACHE_TOKENS = 16384  # of encoder results that are kept, beyond those that a request is midway in


@dataclass(slots=True, frozen=True)
class Array:
    dtype: str  # by NumPy's name
    shape: tuple[int, ...]
    data: bytes

    def numpy(self) -> Any:
        """A copy, which may be written to."""
        import numpy as np

        return np.frombuffer(self.data, self.dtype).reshape(self.shape).copy()


@dataclass(slots=True, frozen=True)
class MediaItem:
    """One run of an encoder: an image or a tile of one, a stretch of sound.

    Its result stands in for the embeddings of `length` tokens from `start` on. With no length it
    has no place in the prompt, and conditions every token. A request's items are in order of
    `start`, and do not overlap.
    """

    digest: bytes  # of the arrays
    arrays: dict[str, Array]
    cost: int  # the positions that the encoder computes; 0 if the arrays are its result already
    start: int = 0
    length: int = 0

    @classmethod
    def of(cls, arrays: Mapping[str, Any], cost: int, start: int = 0, length: int = 0) -> MediaItem:
        """From NumPy arrays."""
        plain = {name: Array(a.dtype.name, a.shape, a.tobytes()) for name, a in arrays.items()}
        digest = hashlib.sha256(ascii([(n, a.dtype, a.shape) for n, a in plain.items()]).encode())
        for array in plain.values():
            digest.update(array.data)
        return cls(digest.digest(), plain, cost, start, length)

    @property
    def end(self) -> int:
        return self.start + self.length


def overlapping(media: Sequence[MediaItem], start: int, end: int) -> Sequence[MediaItem]:
    """The items that stand in for any of these tokens."""
    first = bisect.bisect_right(media, start, key=lambda item: item.end)
    return media[first : bisect.bisect_left(media, end, first, key=lambda item: item.start)]


def media_key(media: Sequence[MediaItem], start: int, end: int) -> bytes:
    """What the items add to the hash of these tokens. Those with no place add to the first's."""
    if not media:
        return b""
    items = [item for item in media if not item.length] if start == 0 else []
    items += overlapping(media, start, end)
    return b"".join(item.digest + item.start.to_bytes(4, "little") for item in items)
