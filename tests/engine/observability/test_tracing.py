"""Spans, as collectors on loopback receive them."""

import asyncio
import contextlib
import http.server
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.servers import serve
from minivllm import ConfigError, SamplingParams
from tests.engine.conftest import RIGGED_PATH

grpc = pytest.importorskip("grpc", reason="needs the extra otel")
COLLECTOR = "opentelemetry.proto.collector.trace.v1"
messages = pytest.importorskip(f"{COLLECTOR}.trace_service_pb2", reason="needs the extra otel")
service = pytest.importorskip(f"{COLLECTOR}.trace_service_pb2_grpc")

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@contextlib.contextmanager
def grpc_collector(received):
    class Servicer(service.TraceServiceServicer):
        def Export(self, request, context):
            received.append(request)
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(Servicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


@contextlib.contextmanager
def http_collector(received):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/traces"
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def spans_in(received):
    """By request id, each with its attributes."""
    found = {}
    for group in (group for request in received for group in request.resource_spans):
        for span in (span for scope in group.scope_spans for span in scope.spans):
            values = {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}
            found[values["gen_ai.request.id"]] = (span, values)
    return found


async def finish(engine, request_id, fault=None, headers=None):
    prompt = {"prompt_token_ids": [1, 2, 3], "cache_salt": fault}
    params = SamplingParams(n=2, max_tokens=5, temperature=0.5)
    async for _ in engine.generate(prompt, params, request_id, trace_headers=headers):
        pass


def test_each_request_gets_one_span_however_it_ends(start_rigged):
    received = []

    async def main():
        await finish(engine, "resumed", "kill@2 once")
        await finish(engine, "culprit", "raise@0")
        await finish(engine, "odd \ud800\n", headers={"traceparent": "nonsense"})
        (await engine.add_request("aborted", [1], SamplingParams())).abort()
        await engine.add_request("cut off", [1], SamplingParams())
        engine.shutdown()

    with http_collector(received) as endpoint:
        engine = start_rigged(otlp_traces_endpoint=endpoint)
        asyncio.run(main())

    spans = spans_in(received)
    failed = {name: bool(span.status.code) for name, (span, _) in spans.items()}
    assert failed == dict.fromkeys(["resumed", "odd ?\n", "aborted"], False) | dict.fromkeys(
        ["culprit", "cut off"], True
    )
    span, values = spans["resumed"]
    assert span.name == "llm_request"
    assert values["gen_ai.usage.prompt_tokens"] == 3
    assert values["gen_ai.usage.completion_tokens"] == 10
    assert values["gen_ai.request.temperature"] == 0.5
    names = ("time_in_queue", "time_to_first_token", "e2e")
    queue, first, whole = (values[f"gen_ai.latency.{name}"] for name in names)
    assert 0 < queue < first < whole


def test_server_joins_the_callers_trace_over_grpc_and_flushes_at_exit(rigged_model):
    received, env = [], {"PYTHONPATH": ":".join(RIGGED_PATH)}
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
    with grpc_collector(received) as endpoint:
        flags = ("--skip-tokenizer-init", "--otlp-traces-endpoint", endpoint)
        with serve(rigged_model, *flags, env=env) as server:
            body = {"prompt": [5], "cache_salt": "kill@2 once"}
            reply = server.post("/v1/completions", body, headers=headers).json()
        assert server.process.returncode == 0

    span, values = spans_in(received)[reply["id"]]
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert values["gen_ai.usage.completion_tokens"] == reply["usage"]["completion_tokens"]


def test_collector_that_never_answers_holds_up_neither_requests_nor_the_end(
    start_rigged, monkeypatch
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", "1000")
    monkeypatch.setattr("minivllm.engine.observability.tracing._FLUSH_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        endpoint = f"http://127.0.0.1:{mute.getsockname()[1]}/v1/traces"
        engine = start_rigged(otlp_traces_endpoint=endpoint)
        asyncio.run(finish(engine, "id"))
        engine.shutdown()

        mute.settimeout(60)
        with mute.accept()[0] as connection:
            assert connection.recv(4) == b"POST"
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")


@pytest.mark.parametrize("endpoint", ["ftp://127.0.0.1", "http://", "127.0.0.1:port"])
def test_endpoint_that_is_no_address_is_refused(start_rigged, endpoint):
    with pytest.raises(ConfigError, match="--otlp-traces-endpoint cannot be"):
        start_rigged(otlp_traces_endpoint=endpoint)


def test_missing_extra_is_named(start_rigged, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    with pytest.raises(ConfigError, match=r"minivllm\[otel\]"):
        start_rigged(otlp_traces_endpoint="http://127.0.0.1:1")
