"""Send inputs ten times past each default limit, and the worst ones within them, and time /health.

The API process runs under a cap on its memory. Linux only. The exit status is 1 if a reply has
another status than it should.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from benchmarks.servers import SERVE, Server, running, tiny_model
from minivllm.config.options.server_args import ServerArgs

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
CONTEXT, QUEUE = 8192, 64
FLAGS = ("--max-model-len", CONTEXT, "--max-num-seqs", 2, "--disable-uvicorn-access-log")
JSON = {"Content-Type": "application/json"}
LIMITS = ServerArgs()
MIB = 2**20


@dataclass
class Case:
    name: str
    status: int
    remedy: str  # the reply must name it
    pieces: list[bytes]  # of the body
    route: str = TEXT
    headers: dict[str, str] = field(default_factory=dict)


@dataclass
class Row:
    name: str
    statuses: Counter[int]
    is_right: bool
    seconds: float  # until the last reply
    health_seconds: float = 0  # the longest that /health took meanwhile


def past_the_limits() -> Iterator[Case]:
    size = 10 * LIMITS.max_body_size
    huge = [b'{"prompt": "', *[b"a" * MIB] * (size // MIB), b'"}']
    announced = {"Content-Length": str(sum(map(len, huge)))}
    yield Case("Body", 413, "--max-body-size", huge, headers=announced)
    yield Case("Body, with no Content-Length", 413, "--max-body-size", huge)
    header = {"X-Pad": "a" * 10 * LIMITS.max_header_size}
    yield Case("Headers", 431, "--max-header-size", [], headers=header)
    yield Case("Nesting", 400, "--max-json-depth", [b'{"a":' * 10 * LIMITS.max_json_depth])
    ids = [b'{"prompt": [', *[b"1," * LIMITS.max_json_values] * 10, b"1]}"]
    yield Case("Values", 400, "--max-json-values", ids)
    yield Case("Prompts", 400, "--max-prompts", _body(prompt=["a"] * 10 * LIMITS.max_prompts))
    yield Case("n", 400, "--max-n", _body(n=10 * LIMITS.max_n))
    yield Case("Stops", 400, "--max-stops", _body(stop=["a"] * 10 * LIMITS.max_stops))
    yield Case(
        "Stop length", 400, "--max-stop-length", _body(stop="a" * 10 * LIMITS.max_stop_length)
    )
    yield Case("Logprobs", 400, "--max-logprobs", _body(logprobs=200))
    yield Case("Context", 400, "--max-model-len", _body(prompt="word " * 10 * CONTEXT))
    text = "word " * (LIMITS.max_body_size // 6)
    yield Case("Context, by a full body of text", 400, "--max-model-len", _body(prompt=text))
    yield Case(
        "Memory, to tokenize that", 400, "--max-queued-bytes", _body(prompt=text), "/tokenize"
    )


def within_the_limits() -> Iterator[Case]:
    count = LIMITS.max_json_values - 100
    text = "word " * (LIMITS.max_body_size // 6)
    yield Case(
        "A full body of text, truncated", 200, "", _body(prompt=text, truncate_prompt_tokens=9)
    )
    yield Case(
        "2M token ids, truncated", 200, "", _body(prompt=[999] * count, truncate_prompt_tokens=9)
    )
    yield Case("2M wrong token ids", 400, "prompt", _body(prompt=[0.5] * count))
    yield Case("1M empty lists", 200, "", _body(unknown=[[]] * (count // 2)))
    messages = [{"role": "user", "content": "Hi"}] * (count // 3)
    yield Case("700k messages", 400, "--max-model-len", _body(messages=messages), CHAT)
    yield Case("Tokenize 4 MB", 200, "", _body(prompt="word " * 800_000), "/tokenize")
    yield Case("Detokenize 2M ids", 200, "", _body(tokens=[999] * count), "/detokenize")
    echo = _body(prompt=[999] * (CONTEXT // 2), echo=True, logprobs=20)
    yield Case("Echo 4k tokens with 20 logprobs each", 200, "", echo)


def measure(cases: Iterator[Case], cap: int) -> list[Row]:
    """`cap` is the memory, in bytes, that the API process may take beyond what it starts with."""
    flags = (*FLAGS, "--max-num-queued-reqs", QUEUE)
    with tiny_model() as model, running([*SERVE, *model, *flags]) as server:
        limit = server.processes()[0].memory_info().data + cap
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (limit, limit))
        return asyncio.run(_measure(server, cases))


async def _measure(server: Server, cases: Iterator[Case]) -> list[Row]:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(600)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as session:
        rows = [await _watched(session, _send(server, case)) for case in cases]
        return [*rows, await _watched(session, _flood(session))]


async def _watched(session: aiohttp.ClientSession, work: Any) -> Row:
    task, longest = asyncio.ensure_future(work), 0.0
    while True:
        start = time.perf_counter()
        async with session.get("/health", raise_for_status=True):
            longest = max(longest, time.perf_counter() - start)
        if (await asyncio.wait([task], timeout=0.01))[0]:
            task.result().health_seconds = longest
            return task.result()


async def _send(server: Server, case: Case) -> Row:
    """By hand, since client libraries give up on a reply that comes before the request's end."""
    is_chunked = "Content-Length" not in case.headers
    headers = JSON | case.headers | ({"Transfer-Encoding": "chunked"} if is_chunked else {})
    lines = [
        f"POST {case.route} HTTP/1.1",
        "Host: localhost",
        *map(": ".join, headers.items()),
        "\r\n",
    ]
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)

    async def write() -> None:
        with contextlib.suppress(ConnectionError):
            writer.write("\r\n".join(lines).encode())
            for piece in [*case.pieces, b""]:
                writer.write(b"%x\r\n%b\r\n" % (len(piece), piece) if is_chunked else piece)
                await writer.drain()

    writing = asyncio.create_task(write())
    head = await reader.readuntil(b"\r\n\r\n")
    if b"content-length:" in head:
        reply = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
    else:  # a large reply comes in chunks, and is made only as fast as it is read
        reply = b""
        while size := int(await reader.readline(), 16):
            reply += (await reader.readexactly(size + 2))[:-2]
    seconds, status = time.perf_counter() - start, int(head.split()[1])
    writing.cancel()
    writer.transport.abort()
    is_right = status == case.status and case.remedy.encode() in reply
    return Row(case.name, Counter([status]), is_right, seconds)


async def _flood(session: aiohttp.ClientSession) -> Row:
    """Requests that would take minutes. Their replies have begun, and they stay open."""
    body = {"prompt": "Hi", "max_tokens": CONTEXT, "ignore_eos": True, "stream": True}
    start = time.perf_counter()
    replies = await asyncio.gather(*(session.post(TEXT, json=body) for _ in range(10 * QUEUE)))
    seconds, statuses = time.perf_counter() - start, Counter(reply.status for reply in replies)
    async with session.get("/load") as load:  # one may have finished, and made room
        num_open = (await load.json())["server_load"]
    is_right = set(statuses) == {200, 429} and num_open <= QUEUE <= statuses[200]
    is_right &= all("Retry-After" in reply.headers for reply in replies if reply.status == 429)
    for reply in replies:
        reply.close()
    return Row(
        f"{10 * QUEUE} requests at once, for a queue of {QUEUE}", statuses, is_right, seconds
    )


def _body(**fields: Any) -> list[bytes]:
    data = json.dumps({"prompt": "Hi", "max_tokens": 1} | fields).encode()
    return [data[start : start + MIB] for start in range(0, len(data), MIB)]


def main(argv: list[str] | None = None) -> int:
    argparse.ArgumentParser("python -m benchmarks.overload", description=__doc__).parse_args(argv)
    is_right = True
    for title, cases, cap in (
        ("Ten times past the limit", past_the_limits(), 512 * MIB),
        ("Within the limits", within_the_limits(), LIMITS.max_queued_bytes),
    ):
        print(
            f"| {title}, capped at +{cap // MIB} MiB | Status | Reply, ms | Slowest /health, ms |"
        )
        print("| --- | --- | ---: | ---: |")
        for row in measure(cases, cap):
            statuses = ", ".join(map(str, sorted(row.statuses))) + (
                "" if row.is_right else " WRONG"
            )
            times = f"{1000 * row.seconds:,.0f} | {1000 * row.health_seconds:,.0f}"
            print(f"| {row.name} | {statuses} | {times} |")
            is_right &= row.is_right
        print()
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
