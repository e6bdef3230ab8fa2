"""Encodes a reply piece by piece, so that a large one is never in memory as a whole.

In the value to encode, an iterator stands for a list, and a function for its result. Each is
evaluated when the encoder reaches it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.json import encode

CHUNK_BYTES = 2**18
_SHORT_LIST = 16


def lazy_if_long(items: Iterable[Any], count: int) -> Iterable[Any]:
    """A short list is faster to build and encode in one go."""
    return list(items) if count <= _SHORT_LIST else iter(items)


def fragments(value: Any) -> Iterator[bytes]:
    """The JSON of `value`, in pieces that each end between two of JSON's tokens."""
    try:
        whole = encode(value)
    except TypeError:  # it is or holds an iterator or a function
        pass
    else:
        yield whole
        return
    if callable(value):
        yield from fragments(value())
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", encode(key))
            yield from fragments(item)
        yield b"}"
    else:
        yield b"["
        for index, item in enumerate(value):
            if index:
                yield b","
            yield from fragments(item)
        yield b"]"


def next_chunk(pieces: Iterator[bytes]) -> bytes:
    """It is shorter than CHUNK_BYTES only if it is the last."""
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        if (size := size + len(piece)) >= CHUNK_BYTES:
            break
    return b"".join(taken)
