"""Stream from `minivllm serve` with a model that costs nothing, and from a bare uvicorn app.

The bare app replays the chunks that the server sent for the same requests. Like any source of
tokens, it lets the other streams run between two chunks. The client is woken only for 32 KiB,
and only stores them, so that it takes next to nothing from either server.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import socket
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import uvicorn
import uvloop

from benchmarks.compare import positive
from benchmarks.free_model import write_free_model
from benchmarks.report import markdown
from benchmarks.servers import SERVE, Server, running
from benchmarks.worker import BenchmarkError, exit_status

ROUTE = "/v1/chat/completions"
FLAGS = ("--load-format", "dummy", "--num-threads", 1, "--disable-uvicorn-access-log")


def report(stream_counts: list[int], num_tokens: int, repeats: int) -> None:
    rows = [["Streams", "Tokens/s", "Chunks/s", "Bare uvicorn, chunks/s", "Ratio of chunks/s"]]
    with tempfile.TemporaryDirectory() as folder:
        model, recording = write_free_model(Path(folder, "model")), Path(folder, "stream")
        bare_app = (sys.executable, "-m", "benchmarks.streaming", "--replay", recording)
        with running([*SERVE, model, *FLAGS]) as ours, running(bare_app) as bare:
            for count in stream_counts:
                length, rounds = min(30_000, num_tokens // count), []
                for _ in range(repeats):
                    seconds, streams = uvloop.run(_stream(ours, count, length))
                    if any(b"".join(events).count(b" w") != length for events in streams):
                        raise BenchmarkError(f"A stream lacks tokens: {streams[0][-2:]}")
                    recording.write_bytes(b"".join(streams[0]))
                    bare.get("/reload")
                    bare_seconds, bare_streams = uvloop.run(_stream(bare, count, length))
                    chunks = sum(map(len, streams)) / seconds
                    bare_chunks = sum(map(len, bare_streams)) / bare_seconds
                    rounds.append((count * length / seconds, chunks, bare_chunks))
                rates = [f"{median(column):,.0f}" for column in zip(*rounds, strict=True)]
                rows.append([str(count), *rates, f"{median(r[1] / r[2] for r in rounds):.2f}×"])
    print(f"Medians of {repeats} rounds, in turns.\n\n{markdown(rows)}")


class _Client(asyncio.Protocol):
    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.data_received = self.pieces.append  # type: ignore[method-assign, assignment]
        self.closed = asyncio.Event()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


async def _stream(server: Server, count: int, length: int) -> tuple[float, list[list[bytes]]]:
    """The seconds that `count` streams take together, and the events of each."""
    messages = [{"role": "user", "content": "Hello"}]
    body = json.dumps({"messages": messages, "max_tokens": length, "stream": True})
    request = (
        f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Connection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    connect = asyncio.get_running_loop().create_connection
    links = [await connect(_Client, "127.0.0.1", server.port) for _ in range(count)]
    for transport, _ in links:
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 2**15)
    start = time.perf_counter()
    for transport, _ in links:
        transport.write(request.encode())
    for _, client in links:
        await client.closed.wait()
    seconds = time.perf_counter() - start
    return seconds, [_events(b"".join(client.pieces)) for _, client in links]


def _events(data: bytes) -> list[bytes]:
    return [line + b"\n\n" for line in data.split(b"\n") if line.startswith(b"data: ")]


def replay(recording: Path, port: int) -> None:
    messages: list[dict[str, Any]] = []

    async def app(scope: Any, receive: Any, send: Any) -> None:
        if scope["path"] == "/reload":
            body = {"type": "http.response.body", "more_body": True}
            messages[:] = [body | {"body": event} for event in _events(recording.read_bytes())]
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for message in messages if scope["path"] == ROUTE else ():
            await send(message)
            await asyncio.sleep(0)
        await send({"type": "http.response.body", "body": b""})

    uvicorn.run(app, port=port, loop="uvloop", http="httptools", lifespan="off", access_log=False)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.streaming", description=__doc__)
    add = parser.add_argument
    add("--streams", type=positive, nargs="+", default=[32, 256], help="default: %(default)s")
    add("--tokens", type=positive, default=500_000, help="of a round; default: %(default)s")
    add("--repeats", type=positive, default=5, help="default: %(default)s")
    add("--replay", type=Path, help=argparse.SUPPRESS)  # be the bare app
    add("--port", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.replay:
        return exit_status(lambda: replay(args.replay, args.port))
    return exit_status(lambda: report(args.streams, args.tokens, args.repeats))


if __name__ == "__main__":
    sys.exit(main())
