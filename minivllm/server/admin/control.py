"""The routes for RL loops: sleep, pause, weight updates and calls into the workers.

They change the model for every client, so they exist only with VLLM_SERVER_DEV_MODE=1.
"""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from minivllm.engine.async_llm import AsyncLLM
from minivllm.protocol.errors import EngineDeadError, RequestError
from minivllm.server.admission import Ticket
from minivllm.server.errors import Refusal, validated
from minivllm.server.http.replies import json_reply


class _Fields(BaseModel):
    """The keywords of an engine method, from the query or from a JSON body."""

    model_config = ConfigDict(extra="forbid")
    lists: ClassVar[tuple[str, ...]] = ()  # given in a query by repeating the key


class _Sleep(_Fields):
    level: int = 1
    mode: str = "abort"


class _WakeUp(_Fields):
    lists = ("tags",)
    tags: list[str] | None = None


class _Pause(_Fields):
    mode: str = "abort"
    wait_for_inflight_requests: bool = False
    clear_cache: bool = True


class _Reset(_Fields):
    reset_running_requests: bool = False
    reset_connector: bool = Field(False, alias="reset_external")


class _Call(_Fields):
    method: str
    timeout: float | None = None
    args: list[Any] | None = None
    kwargs: dict[str, Any] | None = None


class _Init(_Fields):
    init_info: dict[str, Any] | None = None


class _Update(_Fields):
    update_info: dict[str, Any]


class _Finish(_Fields):
    weight_version: str | None = None


def add_routes(app: FastAPI, engine: AsyncLLM) -> None:
    def route(
        verb: str,
        path: str,
        call: Callable[..., Awaitable[Any]],
        fields: type[_Fields] = _Fields,
        reply: Callable[[Any], Any] = lambda _: {},
    ) -> None:
        async def handle(request: Request) -> Response:
            data = await _receive(request)
            try:
                if fields is _Update and _is_binary(request):
                    await engine.update_weights(bytes(data))
                    return json_reply({})
                result = await call(**_parse(request, data, fields))
            except (RequestError, EngineDeadError):
                raise
            except (ValueError, OverflowError) as error:
                raise RequestError(str(error)) from None
            except (TimeoutError, RuntimeError) as error:
                raise Refusal(500, str(error) or "The call timed out, and still runs.") from None
            return json_reply(reply(result))

        app.add_api_route(path, handle, methods=[verb], name=path[1:], include_in_schema=False)

    def keyed(key: str) -> Callable[[Any], Any]:
        return lambda result: {key: result}

    route("POST", "/sleep", engine.sleep, _Sleep)
    route("POST", "/wake_up", engine.wake_up, _WakeUp)
    route("GET", "/is_sleeping", engine.is_sleeping, reply=keyed("is_sleeping"))
    route("POST", "/pause", engine.pause_generation, _Pause, lambda _: {"status": "paused"})
    route("POST", "/resume", engine.resume_generation, reply=lambda _: {"status": "resumed"})
    route("GET", "/is_paused", engine.is_paused, reply=keyed("is_paused"))
    route("POST", "/reset_prefix_cache", engine.reset_prefix_cache, _Reset, keyed("success"))
    route("POST", "/collective_rpc", engine.collective_rpc, _Call, keyed("results"))
    init, update = engine.init_weight_transfer_engine, engine.update_weights
    route("POST", "/init_weight_transfer_engine", lambda **given: init(given), _Init)
    route("POST", "/start_weight_update", engine.start_weight_update)
    route("POST", "/update_weights", lambda **given: update(given), _Update)
    route("POST", "/finish_weight_update", engine.finish_weight_update, _Finish)
    route("GET", "/weight_info", engine.get_weight_version, reply=keyed("weight_version"))
    route("GET", "/server_info", engine.get_vllm_config, reply=keyed("vllm_config"))


async def _receive(request: Request) -> bytearray:
    """These take no place in the queue: it may be full of requests that wait for this one."""
    ticket: Ticket = request.state.ticket
    origin = request.headers.get("origin")
    # A browser sends a POST without a body from any page, and asks no leave first.
    if origin is not None and not ticket.args.allows_origin(origin):
        raise Refusal(403, f"Pages of {origin[:200]} may not call this. See --allowed-origins.")
    flag = "max_queued_bytes" if _is_binary(request) else "max_body_size"
    limit, data = getattr(ticket.args, flag), bytearray()
    async for chunk in request.stream():
        if len(data) + len(chunk) > limit:
            remedy = f"Send less at a time, or raise --{flag.replace('_', '-')}."
            raise Refusal(413, f"The body has over {limit:,} bytes. {remedy}")
        data += chunk
    return data


def _is_binary(request: Request) -> bool:
    return request.headers.get("content-type", "").lower() == "application/octet-stream"


def _parse(request: Request, data: bytearray, fields: type[_Fields]) -> dict[str, Any]:
    query = request.query_params
    try:
        given = {key: query.getlist(key) if key in fields.lists else query[key] for key in query}
        given |= {**json.loads(data or "{}")}
    except (ValueError, TypeError, RecursionError):
        raise RequestError(
            "The body must be a JSON object. To /update_weights, a safetensors file can be sent "
            "with Content-Type: application/octet-stream."
        ) from None
    return dict(validated(fields, given))
