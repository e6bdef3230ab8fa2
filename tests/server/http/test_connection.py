"""What clients do on one connection: offers to upgrade, and pipelining."""

import json
import re
import socket

import pytest

from benchmarks.servers import wait_for
from minivllm.server.http.connection import MAX_PIPELINED_BYTES, MAX_PIPELINED_REQUESTS
from tests.server.conftest import ENDLESS, wait_until_idle

H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQ\r\n"
CLOSE = "Connection: close\r\n"


def request(name, headers="", is_chunked=False, **fields):
    body = json.dumps({"prompt": [5], "max_tokens": 1, "request_id": name} | fields)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    if is_chunked:
        rest = f"Transfer-Encoding: chunked\r\n\r\n{len(body):x}\r\n{body}\r\n0\r\n\r\n"
    else:
        rest = f"Content-Length: {len(body)}\r\n\r\n{body}"
    return (head + headers + rest).encode()


def connect(server):
    link = socket.create_connection(("127.0.0.1", server.port), timeout=120)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


def answered(link):
    """The names of the requests that were answered before the server closed the connection."""
    with link.makefile("rb") as stream:
        return re.findall(r'"id":"cmpl-(\w+)"', stream.read().decode())


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("piece", [7, 10_000])
def test_an_offer_to_upgrade_is_ignored(server, is_chunked, piece):
    data = request("a", H2C, is_chunked) + request("b", H2C, is_chunked) + request("c", CLOSE)
    with connect(server) as link:
        for start in range(0, len(data), piece):
            link.sendall(data[start : start + piece])
        assert answered(link) == ["a", "b", "c"]


def test_connect_is_refused(server):
    with connect(server) as link:
        link.sendall(b"CONNECT localhost:1 HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert link.recv(100).startswith(b"HTTP/1.1 400 ")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("padding", [0, 4 * MAX_PIPELINED_BYTES])
def test_a_pipelining_clients_hang_up_aborts_its_request(server, stream, padding):
    with connect(server) as link:
        link.sendall(request("a", stream=stream, **ENDLESS))
        wait_for(lambda: server.metric("num_requests_running"))
        link.sendall(request("b", user="a" * padding, **ENDLESS) + request("c", **ENDLESS))
        before = server.metric("generation_tokens_total")
    wait_until_idle(server)
    assert server.metric("generation_tokens_total") - before < ENDLESS["max_tokens"] / 2


def test_a_pipeline_past_its_bound_is_answered_in_part_and_closed(server):
    names = [str(index) for index in range(2 * MAX_PIPELINED_REQUESTS)]
    with connect(server) as link:
        link.sendall(request("first", max_tokens=500, ignore_eos=True))
        link.sendall(b"".join(map(request, names)))
        first, *others = answered(link)
    assert (first, others) == ("first", names[: len(others)])
    assert MAX_PIPELINED_REQUESTS - 1 <= len(others) < len(names)
