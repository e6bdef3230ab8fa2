"""The routes that describe the server: its models, health, version, load and metrics."""

from __future__ import annotations

import time
from collections.abc import Callable

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST

from minivllm.engine.protocol import EngineClient
from minivllm.server.admission import Admission
from minivllm.server.fields import Body
from minivllm.server.http.replies import Json, json_reply
from minivllm.version import __version__


def add_routes(
    app: FastAPI, engine: EngineClient, admission: Admission, render_metrics: Callable[[], bytes]
) -> None:
    config, started = engine.model_config, int(time.time())

    def model_card(name: str) -> Json:
        lora = engine.adapters.added.get(name)
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "minivllm",
            "root": lora.lora_path if lora else config.model,
            "parent": lora and (lora.base_model_name or config.served_model_name),
            "max_model_len": config.max_model_len,
            "permission": [],
        }

    @app.get("/v1/models")
    async def list_models() -> Response:
        names = [*config.served_model_names, *engine.adapters.added]
        return json_reply({"object": "list", "data": [*map(model_card, names)]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        Body(model=name).check_model(engine)
        return json_reply(model_card(name)) if name else await list_models()

    @app.get("/health")
    @app.head("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        """Liveness: 503 only when the engine is dead for good."""
        return Response(status_code=503 if engine.errored else 200)

    @app.get("/health/ready")
    @app.head("/health/ready")
    async def ready() -> Response:
        """Readiness: 503 while the engine restarts, sleeps or lacks weights, and in a drain."""
        return Response(status_code=200 if engine.is_ready and not admission.is_draining else 503)

    @app.get("/version")
    async def version() -> Response:
        return json_reply({"version": __version__})

    @app.get("/load")
    async def load() -> Response:
        return json_reply({"server_load": engine.num_unfinished_requests})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(render_metrics(), media_type=CONTENT_TYPE_LATEST)
