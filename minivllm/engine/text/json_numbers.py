"""Limits the count of numbers in data that is about to be serialized as JSON.

`json.dumps` holds the GIL. It writes 30 MB of strings in a fraction of a second, but takes several
seconds for 30 MB of floats or long integers, during which the server could not respond.
"""

from __future__ import annotations

from typing import Any

MAX_NUMBERS = 2**18  # serializing this many numbers takes about a quarter of a second


def has_too_many_numbers(data: Any) -> bool:
    """A long integer counts once for every 16 bits. Raises RecursionError for a cycle."""
    return _count([data]) > MAX_NUMBERS


def _count(values: Any) -> int:
    total = 0
    for value in values:
        if isinstance(value, dict):
            total += _count(value.values())
        elif isinstance(value, list | tuple):
            total += _count(value)
        elif isinstance(value, float):
            total += 1
        elif isinstance(value, int):
            total += 1 + value.bit_length() // 16
    return total
