"""Sends a batch's requests to the server's ASGI app without a socket, so every route works."""

from __future__ import annotations

import asyncio
import json
import logging
from typing import Any

from starlette.types import ASGIApp, Message
from tqdm import tqdm

from minivllm.cli.batch.requests import Row
from minivllm.cli.batch.results import ResultFile
from minivllm.protocol.errors import EngineDeadError

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1  # the wait before retrying a request that got a 429


async def run_batch(app: ASGIApp, results: ResultFile, concurrency: int) -> None:
    """Only `concurrency` requests are in memory at a time."""
    pending, num_done = results.pending(), results.num_done

    async def work() -> None:
        for row, key in pending:
            results.write(row, key, *await _answer(app, row, key))
            bar.update()

    with tqdm(total=results.num_rows, initial=num_done, desc="Running batch", unit="row") as bar:
        count = min(concurrency, results.num_rows - num_done)
        # If one worker fails, closing the event loop cancels the others.
        await asyncio.gather(*(work() for _ in range(count)))


async def _answer(app: ASGIApp, row: Row, key: str) -> tuple[int, Any, str | None]:
    """The status, the body, and what went wrong."""
    if row.problem:
        return 400, None, row.problem
    while (reply := await _post(app, row, key))[0] == 429:
        await asyncio.sleep(_RETRY_SECONDS)
    status, data = reply
    try:
        body = json.loads(data)
    except ValueError:
        return 400, None, f"{row.url[:200]} is not a route that answers in JSON."
    if status == 200:
        return status, body, None
    message = body["error"]["message"]
    if status == 503:  # the engine is down, so leave the row for the next run
        raise EngineDeadError(f"{message} Run the same command again to resume.")
    return status, body, message


async def _post(app: ASGIApp, row: Row, key: str) -> tuple[int, bytes]:
    status, parts = 500, []
    unsent: list[Message] = [{"type": "http.request", "body": row.body}]

    async def receive() -> Message:
        return unsent.pop() if unsent else await asyncio.Future()  # the client never disconnects

    async def send(message: Message) -> None:
        nonlocal status
        status = message.get("status", status)
        parts.append(message.get("body", b""))

    path, _, query = row.url.partition("?")
    headers = [(b"content-type", b"application/json"), (b"x-request-id", key.encode())]
    scope = {"type": "http", "method": "POST", "path": path.rstrip("/") or "/", "headers": headers}
    try:
        await app(scope | {"query_string": query.encode(errors="replace")}, receive, send)
    except Exception:  # the app has already sent a 500 reply
        logger.exception("Line %d failed.", row.line)
    return status, b"".join(parts)
