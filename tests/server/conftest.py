import contextlib
import json
import socket

import pytest

from benchmarks.servers import serve, wait_for

ENDLESS = {"max_tokens": 100_000, "ignore_eos": True}
LONG_CONTEXT = ("--hf-overrides.max_position_embeddings", "131072")
HELLO = [{"role": "user", "content": "Hello!"}]


@pytest.fixture(scope="package")
def server(tiny_llama):
    """Default flags, but for a context long enough that an ENDLESS request never ends by itself."""
    flags = ("--served-model-name", "tiny", "alias", "--max-num-seqs", "4")
    with serve(tiny_llama, *LONG_CONTEXT, *flags) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="package")
def client(server):
    with server.client() as opened:
        yield opened


@pytest.fixture(scope="package")
def force(server):
    """force(text) is the logit_bias under which the model writes only that token."""

    def bias(text):
        (token,) = server.post("/tokenize", {"prompt": text}).json()["tokens"]
        return {str(token): 100}

    return bias


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def events(text):
    """The JSON events of a stream, which must be well formed to its end."""
    *blocks, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(block.startswith("data: ") and "\n" not in block for block in blocks)
    return [strict_json(block.removeprefix("data: ")) for block in blocks]


def refusal(response, status=400):
    """The error of a reply, which must have OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["code"] == status
    return error


def wait_until_idle(server):
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    wait_for(lambda: server.get("/load").json() == {"server_load": 0})
    wait_for(lambda: not any(server.metric(name) for name in gauges))


@contextlib.contextmanager
def open_request(server, route, body):
    """Sends a request, reads nothing, and hangs up when the block ends."""
    data = json.dumps(body | ENDLESS).encode()
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        yield
