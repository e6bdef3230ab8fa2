"""POST /v1/load_lora_adapter and /v1/unload_lora_adapter."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from minivllm.config.options.option import is_switched_on
from minivllm.engine.async_llm import AsyncLLM
from minivllm.protocol.errors import RequestError
from minivllm.protocol.lora import AdapterNotFoundError, LoRARequest
from minivllm.server.errors import NotFoundError
from minivllm.server.fields import MAX_ID_LENGTH, Body


class UnloadBody(Body):
    lora_name: str = Field(min_length=1, max_length=MAX_ID_LENGTH)


class LoadBody(UnloadBody):
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False


def add_routes(
    app: FastAPI,
    load: Callable[[str, str, bool], Awaitable[None]],
    unload: Callable[[str], Awaitable[None]],
) -> None:
    # These routes are off by default, since they let a client choose which files the server reads.
    is_allowed = is_switched_on("ALLOW_RUNTIME_LORA_UPDATING")

    def check_allowed() -> None:
        if not is_allowed:
            raise NotFoundError(
                "This server does not load or unload adapters while it runs. Start it with "
                "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
            )

    @app.post("/v1/load_lora_adapter")
    async def load_lora_adapter(body: LoadBody, request: Request) -> Response:
        check_allowed()
        await load(body.lora_name, body.lora_path, body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @app.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter(body: UnloadBody, request: Request) -> Response:
        check_allowed()
        await unload(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


class AdapterLoader:
    """Assigns ids to LoRA adapter names, and lets only one client load a name at a time."""

    def __init__(self, engine: AsyncLLM) -> None:
        self._engine, self._added, self._loading = engine, engine.adapters.added, set[str]()
        self._ids = itertools.count(max(engine.adapters.ids(), default=0) + 1)

    async def load(self, name: str, path: str, inplace: bool) -> None:
        if name in self._engine.model_config.served_model_names:
            raise RequestError(f"{name!r} is the base model's name. Choose another.", "lora_name")
        if name in self._loading or (name in self._added and not inplace):
            raise RequestError(
                f"The adapter {name!r} has already been loaded, or is being loaded. To replace "
                "a loaded one, set load_inplace.",
                "lora_name",
            )
        lora_id = self._added[name].lora_int_id if name in self._added else next(self._ids)
        self._loading.add(name)
        try:
            await self._engine.add_lora(LoRARequest(name, lora_id, path))
        except AdapterNotFoundError as error:
            raise NotFoundError(str(error), error.param) from None
        finally:
            self._loading.remove(name)

    async def unload(self, name: str) -> None:
        if name not in self._added:
            raise NotFoundError(f"There is no adapter {name!r}. See /v1/models.", "lora_name")
        await self._engine.remove_lora(self._added[name].lora_int_id)
