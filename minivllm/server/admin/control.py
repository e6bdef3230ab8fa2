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
from minivllm.engine.protocol import EngineClient
from minivllm.protocol.errors import EngineDeadError, RequestError
from minivllm.server.admission import RequestContext
from minivllm.server.errors import Refusal, validated
from minivllm.server.http.replies import json_reply


class _Fields(BaseModel):
    """The keywords of an engine method, from the query or from a JSON body."""

    model_config = ConfigDict(extra="forbid")
    lists: ClassVar[tuple[str, ...]] = ()  # given in a query by repeating the key
    as_one: ClassVar[str | None] = None  # the keyword under which all fields go as one dict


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


class _Rpc(_Fields):
    method: str
    timeout: float | None = None
    args: list[Any] | None = None
    kwargs: dict[str, Any] | None = None


class _Init(_Fields):
    as_one = "request"
    init_info: dict[str, Any] | None = None


class _Update(_Fields):
    as_one = "weights"
    update_info: dict[str, Any]


class _Finish(_Fields):
    weight_version: str | None = None


def add_routes(app: FastAPI, engine: EngineClient) -> None:
    def route(
        verb: str,
        path: str,
        method: Callable[..., Awaitable[Any]],
        fields: type[_Fields] = _Fields,
        reply: Callable[[Any], Any] = lambda _: {},
    ) -> None:
        """Serve a method of AsyncLLM. It is called by name, as it may be in another process."""

        async def handle(request: Request) -> Response:
            data = await _receive(request)
            try:
                if fields is _Update and _is_binary(request):
                    keywords: dict[str, Any] = {"weights": bytes(data)}
                else:
                    keywords = _parse(request, data, fields)
                result = await engine.call(method.__name__, **keywords)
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

    route("POST", "/sleep", AsyncLLM.sleep, _Sleep)
    route("POST", "/wake_up", AsyncLLM.wake_up, _WakeUp)
    route("GET", "/is_sleeping", AsyncLLM.is_sleeping, reply=keyed("is_sleeping"))
    route("POST", "/pause", AsyncLLM.pause_generation, _Pause, lambda _: {"status": "paused"})
    route("POST", "/resume", AsyncLLM.resume_generation, reply=lambda _: {"status": "resumed"})
    route("GET", "/is_paused", AsyncLLM.is_paused, reply=keyed("is_paused"))
    route("POST", "/reset_prefix_cache", AsyncLLM.reset_prefix_cache, _Reset, keyed("success"))
    route("POST", "/collective_rpc", AsyncLLM.collective_rpc, _Rpc, keyed("results"))
    route("POST", "/init_weight_transfer_engine", AsyncLLM.init_weight_transfer_engine, _Init)
    route("POST", "/start_weight_update", AsyncLLM.start_weight_update)
    route("POST", "/update_weights", AsyncLLM.update_weights, _Update)
    route("POST", "/finish_weight_update", AsyncLLM.finish_weight_update, _Finish)
    route("GET", "/weight_info", AsyncLLM.get_weight_version, reply=keyed("weight_version"))

    @app.get("/server_info", include_in_schema=False)
    async def server_info(request: Request) -> Response:
        _parse(request, await _receive(request), _Fields)  # checks the origin, and takes no field
        return json_reply({"vllm_config": engine.vllm_config})


async def _receive(request: Request) -> bytearray:
    """Read the body without taking a queue slot, as paused requests may hold all of them."""
    context: RequestContext = request.state.context
    origin = request.headers.get("origin")
    # Any web page can make a browser send a POST without a body, with no CORS preflight.
    if origin is not None and not context.args.allows_origin(origin):
        raise Refusal(403, f"Pages of {origin[:200]} may not call this. See --allowed-origins.")
    flag = "max_queued_bytes" if _is_binary(request) else "max_body_size"
    limit, data = getattr(context.args, flag), bytearray()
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
    keywords = dict(validated(fields, given))
    return {fields.as_one: keywords} if fields.as_one else keywords
