"""Puts the routes, the error handlers and the middleware together into one ASGI app."""

from __future__ import annotations

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from minivllm.config.option import from_environment
from minivllm.engine.async_llm import AsyncLLM
from minivllm.entrypoints.openai import (
    adapters,
    audio,
    chat,
    completions,
    errors,
    messages,
    pooling,
    responses,
    status,
    tokenization,
)
from minivllm.entrypoints.openai.admission import Admission
from minivllm.entrypoints.openai.bodies import JsonRoute
from minivllm.entrypoints.openai.chat_pipeline import ChatPipeline
from minivllm.entrypoints.openai.middleware import ApiKeyCheck, RequestIdHeader, RequestLifetime
from minivllm.version import __version__


def build_app(engine: AsyncLLM, admission: Admission, chat_template: str | None = None) -> FastAPI:
    args = admission.args
    app = FastAPI(
        title="minivllm",
        version=__version__,
        openapi_url=None if args.disable_fastapi_docs else "/openapi.json",
        responses={"4XX": {"model": errors.ErrorReply}},
    )
    # As an argument it warns, and uvicorn's own would refuse paths that already have the prefix.
    app.root_path = (args.root_path or "").rstrip("/")
    app.router.route_class = JsonRoute
    pipeline = ChatPipeline(engine, args, chat_template)
    chat.add_routes(app, pipeline, args)
    completions.add_routes(app, engine, args)
    responses.add_routes(app, pipeline)
    messages.add_routes(app, pipeline)
    pooling.add_routes(app, pipeline)
    tokenization.add_routes(app, pipeline)
    audio.add_routes(app, engine)
    status.add_routes(app, engine, admission)
    adapters.add_routes(app, engine)
    if from_environment("SERVER_DEV_MODE") in ("1", "true", "True"):
        from minivllm.entrypoints.openai import control

        control.add_routes(app, engine)
    errors.add_handlers(app)

    # The last one added sees a request first.
    app.add_middleware(RequestLifetime, admission=admission)
    if args.api_key:
        app.add_middleware(ApiKeyCheck, keys=args.api_key)
    if args.enable_request_id_headers:
        app.add_middleware(RequestIdHeader)
    if args.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.rstrip("/") for origin in args.allowed_origins],
            allow_methods=args.allowed_methods or ["*"],
            allow_headers=args.allowed_headers or ["*"],
            allow_credentials=args.allow_credentials,
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    return app
