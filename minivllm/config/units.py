"""Sizes as they are written in messages."""


def format_bytes(count: float) -> str:
    count = max(0, count)
    for unit, size in (("GiB", 2**30), ("MiB", 2**20)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count / 2**10:,.1f} KiB"
