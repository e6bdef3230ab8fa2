"""What applies to every route. All of it is pure ASGI, so a streamed chunk passes no queue."""

from __future__ import annotations

import asyncio
import hashlib
import hmac
import uuid
from contextlib import ExitStack

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from minivllm.entrypoints.openai.admission import Admission, Ticket
from minivllm.entrypoints.openai.errors import Refusal, anthropic_error, is_anthropic

# The page of the dashboard holds no data, and asks for the key.
OPEN_ROUTES = ("/health", "/health/ready", "/ping", "/metrics", "/dashboard")


class RequestLifetime:
    """Gives a request its `state.ticket`, and cancels a handler whose client has left."""

    def __init__(self, app: ASGIApp, admission: Admission) -> None:
        self.app, self.admission = app, admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = asyncio.current_task()
        assert handler is not None
        client_left = False

        async def watch() -> None:
            nonlocal client_left
            await receive()  # after the body, the only message is the disconnect
            client_left = True
            handler.cancel()

        async def receive_then_watch() -> Message:
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                cleanup.callback(asyncio.create_task(watch()).cancel)
            return message

        with ExitStack() as cleanup:
            ticket = Ticket(self.admission, cleanup, Headers(scope=scope))
            scope.setdefault("state", {})["ticket"] = ticket
            try:
                await self.app(scope, receive_then_watch, send)
            except asyncio.CancelledError:
                if not client_left:
                    raise


class ApiKeyCheck:
    def __init__(self, app: ASGIApp, keys: list[str]) -> None:
        self.app, self.keys = app, ApiKeys(keys)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, root = scope["path"], scope.get("root_path", "")
        if route.startswith(f"{root}/"):
            route = route.removeprefix(root)
        is_open = scope["method"] == "OPTIONS" or route in OPEN_ROUTES
        if is_open or self.keys.admit(dict(scope["headers"])):
            await self.app(scope, receive, send)
        else:
            body: object = {"error": "Unauthorized"}
            if is_anthropic(route):
                body = anthropic_error(Refusal(401, "Send the server's key as x-api-key."))
            refusal = JSONResponse(body, 401, {"WWW-Authenticate": "Bearer"})
            await refusal(scope, receive, send)


class ApiKeys:
    """Wants `Authorization: Bearer KEY`, or `x-api-key: KEY` as Anthropic's clients send."""

    def __init__(self, keys: list[str]) -> None:
        # Digests have one length, so the time of a comparison tells nothing of the key's.
        self.digests = [_digest(key.encode(errors="surrogateescape")) for key in keys]

    def admit(self, headers: dict[bytes, bytes]) -> bool:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b""]
        return sum(hmac.compare_digest(_digest(o), d) for o in offered for d in self.digests) > 0


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key.strip()).digest()


class RequestIdHeader:
    """Answers with the request's X-Request-Id, or with a new one that the reply's id shares."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope.setdefault("state", {})
        state["request_id"] = Headers(scope=scope).get("x-request-id") or uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).append("X-Request-Id", state["request_id"])
            await send(message)

        await self.app(scope, receive, send_with_id)
