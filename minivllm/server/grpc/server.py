"""GrpcServer: serves VllmEngine on a port, with health checks, reflection and the API key.

It inherits the HTTP server's signal handling, draining and engine watch, but opens no HTTP socket.
"""

from __future__ import annotations

import asyncio
import socket
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from smg_grpc_proto import vllm_engine_pb2_grpc

from minivllm.engine.async_llm import AsyncLLM
from minivllm.protocol.errors import ConfigError
from minivllm.server.grpc.service import VllmEngine, user_of
from minivllm.server.http.middleware import ApiKeys
from minivllm.server.http.server import FINAL_FLUSH_SECONDS, LOOPBACK_HINT, Server

SERVICE, HEALTH = "vllm.grpc.engine.VllmEngine", "grpc.health.v1.Health"
_WATCH_SECONDS = 0.25


class GrpcServer(Server):
    serves_http = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        args, service = self.args, VllmEngine(self.engine, self.admission)
        self._grpc = grpc.aio.server(
            interceptors=[_KeyCheck(ApiKeys(args))] if args.api_key else [],
            options=[
                ("grpc.so_reuseport", 0),  # a second server must not silently share the port
                ("grpc.max_receive_message_length", min(args.max_body_size, 2**31 - 1)),
                ("grpc.max_metadata_size", args.max_header_size),
                ("grpc.absolute_max_metadata_size", args.max_header_size),
                # Allow routers' keepalive pings, for which gRPC by default closes the connection.
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.http2.min_ping_interval_without_data_ms", 5000),
            ],
        )
        vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server(service, self._grpc)
        health_pb2_grpc.add_HealthServicer_to_server(_Health(self.engine, service), self._grpc)
        reflection.enable_server_reflection([SERVICE, HEALTH, reflection.SERVICE_NAME], self._grpc)
        self._take_over_address()
        await self._grpc.start()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        await self._grpc.stop(FINAL_FLUSH_SECONDS)

    def _take_over_address(self) -> None:
        """Rebind the address that the listener reserved, as gRPC cannot adopt an open socket."""
        args, url = self.args, self.listener.url()
        self._address = f"unix:{url}" if args.uds else url.partition("://")[2]
        self._is_loopback = self.listener.is_loopback
        self.listener.close()
        try:
            if args.ssl_certfile:
                files = (args.ssl_keyfile or args.ssl_certfile, args.ssl_certfile)
                pair = tuple(Path(name).read_bytes() for name in files)
                self._grpc.add_secure_port(self._address, grpc.ssl_server_credentials([pair]))
            else:
                self._grpc.add_insecure_port(self._address)
        except RuntimeError as error:
            raise ConfigError(
                f"Another program took {self._address} while the model loaded. "
                "Stop it, or pass another --port."
            ) from error

    def _greeting(self) -> str:
        text = f"Serving {self.engine.model_config.served_model_name} by gRPC on {self._address}."
        return text + LOOPBACK_HINT if self._is_loopback else text


class _Health:
    """gRPC's health service. The empty service name is liveness, and VllmEngine is readiness."""

    def __init__(self, engine: AsyncLLM, service: VllmEngine) -> None:
        self._probes = {"": lambda: not engine.errored, SERVICE: lambda: service.is_ready}

    async def Check(self, request: Any, rpc: Any) -> Any:
        if request.service not in self._probes:
            await rpc.abort(grpc.StatusCode.NOT_FOUND, f"Name no service, or {SERVICE}.")
        return self._status(request.service)

    async def List(self, request: Any, rpc: Any) -> Any:
        return health_pb2.HealthListResponse(statuses={n: self._status(n) for n in self._probes})

    async def Watch(self, request: Any, rpc: Any) -> None:
        sent = None
        while True:
            if (status := self._status(request.service)) != sent:
                await rpc.write(sent := status)
            await asyncio.sleep(_WATCH_SECONDS)

    def _status(self, name: str) -> Any:
        probe = self._probes.get(name)
        status = "SERVICE_UNKNOWN" if probe is None else "SERVING" if probe() else "NOT_SERVING"
        return health_pb2.HealthCheckResponse(status=status)


class _KeyCheck(grpc.aio.ServerInterceptor):
    """Rejects a call without a valid API key before reading it. Health checks need no key."""

    def __init__(self, keys: ApiKeys) -> None:
        self._keys = keys

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        is_probe = details.method.startswith((f"/{HEALTH}/", f"/{SERVICE}/HealthCheck"))
        if is_probe or user_of(self._keys, details.invocation_metadata) is not None:
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, requests: Any, rpc: Any) -> None:
        message = "The key is missing or wrong. Send it as the metadata authorization: Bearer KEY."
        await rpc.abort(grpc.StatusCode.UNAUTHENTICATED, message)
