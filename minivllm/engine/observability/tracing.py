"""Tracer: sends an OpenTelemetry span for each request, under vLLM's names. It sends no text."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from minivllm.config import ModelConfig
from minivllm.engine.output_processor import RequestState
from minivllm.protocol.errors import ConfigError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.trace import Span

_FLUSH_SECONDS = 3  # the longest that an unresponsive collector can delay the exit


class Tracer:
    """A thread sends the spans in batches, and drops them if the collector falls far behind."""

    def __init__(self, endpoint: str, model: ModelConfig) -> None:
        try:
            from opentelemetry import trace
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            exporter = _exporter(endpoint)
        except ImportError as error:
            raise ConfigError(
                f"--otlp-traces-endpoint needs OpenTelemetry ({error}). "
                "Run: pip install 'minivllm[otel]'"
            ) from error
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = Resource.create({"service.name": "minivllm"})
        # The tracer provider is private to the engine, and is not OpenTelemetry's global provider.
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(exporter))
        self._flush = weakref.finalize(self, _flush, provider)
        self._tracer = provider.get_tracer("minivllm")
        self._kind, self._error = trace.SpanKind.SERVER, trace.StatusCode.ERROR
        self._propagator = TraceContextTextMapPropagator()
        self._model_name = model.served_model_name
        self._spans: dict[RequestState, Span] = {}

    def start(self, state: RequestState, headers: Mapping[str, str]) -> None:
        """`headers` may name the caller's span, in traceparent and tracestate."""
        request, params = state.request, state.request.core.params
        attributes: dict[str, Any] = {
            # A lone surrogate cannot be encoded, and would drop the whole batch of spans.
            "gen_ai.request.id": str(request.request_id)[:256].encode(errors="replace").decode(),
            "gen_ai.response.model": self._model_name,
            "gen_ai.request.temperature": params.temperature,
            "gen_ai.request.top_p": params.top_p,
            "gen_ai.request.max_tokens": params.max_tokens,
            "gen_ai.request.n": params.n,
            "gen_ai.usage.prompt_tokens": len(request.core.prompt_token_ids),
        }
        arrival = time.time_ns() - int(1e9 * (time.monotonic() - request.queued_ts))
        self._spans[state] = self._tracer.start_span(
            "llm_request", self._propagator.extract(headers), self._kind, attributes, (), arrival
        )

    def end(self, state: RequestState, error: str | None = None) -> None:
        span = self._spans.pop(state)
        span.set_attributes(dict(_results(state)))
        if error or any(choice.finish_reason == "error" for choice in state.choices):
            span.set_status(self._error, error)
        span.end()

    def shutdown(self, cause: str) -> None:
        for state in list(self._spans):
            self.end(state, cause)
        self._flush()


def _results(state: RequestState) -> Iterator[tuple[str, Any]]:
    times = state.timings()
    yield "gen_ai.usage.completion_tokens", times.num_generation_tokens
    yield "gen_ai.response.finish_reasons", [c.finish_reason or "error" for c in state.choices]
    yield "gen_ai.latency.e2e", time.monotonic() - times.queued_ts
    if times.first_token_ts:
        yield "gen_ai.latency.time_in_queue", times.scheduled_ts - times.queued_ts
        yield "gen_ai.latency.time_to_first_token", times.first_token_latency
        yield "gen_ai.latency.time_in_model_prefill", times.first_token_ts - times.scheduled_ts
        yield "gen_ai.latency.time_in_model_decode", times.last_token_ts - times.first_token_ts
        yield "gen_ai.latency.time_in_model_inference", times.last_token_ts - times.scheduled_ts


def _exporter(endpoint: str) -> SpanExporter:
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"grpc://{endpoint}")
        is_valid = url.hostname and url.port != 0 and url.scheme in ("grpc", "http", "https")
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ConfigError(
            f"--otlp-traces-endpoint cannot be {endpoint!r}. Give http://localhost:4317 for gRPC, "
            "or http://localhost:4318/v1/traces for HTTP."
        )
    names = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    has_path = bool(url.path.strip("/"))
    protocol = next(filter(None, map(os.environ.get, names)), None)
    protocol = protocol or ("http/protobuf" if has_path else "grpc")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(endpoint)
    if protocol == "http/protobuf" and url.scheme != "grpc":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter(endpoint if has_path else f"{endpoint.rstrip('/')}/v1/traces")
    raise ConfigError(
        f"Spans cannot be sent to {endpoint} with the protocol {protocol!r}. Set {names[0]} to "
        "grpc, or to http/protobuf with an http:// or https:// endpoint."
    )


def _flush(provider: TracerProvider) -> None:
    try:
        thread = threading.Thread(target=provider.shutdown, daemon=True)
        thread.start()
    except RuntimeError:  # an interpreter that is exiting may start no thread
        provider.shutdown()
    else:
        thread.join(_FLUSH_SECONDS)
