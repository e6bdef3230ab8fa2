"""Whatever a request inside the limits asks for, the server's memory stays within its budget."""

import contextlib
import http.client
import json
import math
import random
import socket
import sys
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import psutil
import pytest
from PIL import Image

from benchmarks.servers import serve
from tests.engine.media.images.models import data_url, file_of, picture, save_idefics3
from tests.engine.media.images.test_server import chat
from tests.server.conftest import HELLO, wait_until_idle
from tests.server.large_requests import (
    CONTEXT,
    GENERATION_ROUTES,
    POOLING_ROUTES,
    VOCABULARY,
    Draw,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")

MIB = 2**20
BUDGET = 200 * MIB
CONSTANT = 200 * MIB  # docs/operations.md states it
PATIENCE = 2  # seconds of generation, after which the client hangs up
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
ALL_IDS = list(range(VOCABULARY))
LONG_STOPS = [f"{index:04}{'龜' * 1020}" for index in range(1024)]


class Watched:
    def __init__(self, server, warm_up):
        self.server = server
        self.client = httpx.Client(base_url=server.url, timeout=120, trust_env=False)
        for route, body in warm_up:  # imports, the grammar compiler and the step's buffers
            assert server.post(route, body).status_code == 200
        self.start = self._memory("VmRSS")

    def send(self, *requests, patience=PATIENCE, bound=BUDGET + CONSTANT):
        """Sends them at once, checks the bounds, and returns each one's status."""
        bodies = [
            (route, json.dumps(body, ensure_ascii=False).encode()) for route, body in requests
        ]
        for process in self.server.processes():
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets VmHWM
        stall, deadline = 0, math.inf
        links = [http.client.HTTPConnection("127.0.0.1", self.server.port) for _ in bodies]
        with ThreadPoolExecutor(len(bodies)) as threads:
            replies = [
                threads.submit(post, c, *body) for c, body in zip(links, bodies, strict=True)
            ]
            while wait(replies, 0.02).not_done:
                stall = max(stall, self._health_delay())
                if deadline == math.inf and self.client.get("/load").json()["server_load"]:
                    deadline = time.monotonic() + patience
                for link in links if time.monotonic() > deadline else ():
                    with contextlib.suppress(OSError, AttributeError):
                        link.sock.shutdown(socket.SHUT_RDWR)
        wait_until_idle(self.server)
        statuses, growth = [r.result() for r in replies], self._memory("VmHWM") - self.start
        summary = [(route, {k: f"{v!r:.40}" for k, v in body.items()}) for route, body in requests]
        print(f"{statuses} {growth / MIB:.0f} MiB {stall:.2f} s {summary}")

        assert set(statuses) <= {None, 200, 400, 404, 413, 429}, summary
        assert growth <= bound, summary
        assert stall < 1, summary
        return statuses

    def _health_delay(self):
        """In the server's processor time, if that is less, so other programs cannot add to it."""
        process = psutil.Process(self.server.process.pid)
        began, used = time.monotonic(), sum(process.cpu_times()[:2])
        assert self.client.get("/health").status_code == 200
        assert time.monotonic() - began < 15  # an event loop that blocks uses no processor time
        return min(time.monotonic() - began, sum(process.cpu_times()[:2]) - used)

    def _memory(self, name):
        """Summed over all processes."""
        files = [Path(f"/proc/{p.pid}/status").read_text() for p in self.server.processes()]
        return sum(1024 * int(text.split(f"{name}:")[1].split()[0]) for text in files)


def post(link, route, data):
    """Reads the reply and drops it. Returns its status, or None if the client hung up first."""
    status = None
    with contextlib.closing(link), contextlib.suppress(OSError, http.client.HTTPException):
        link.request("POST", route, data, {"Content-Type": "application/json"})
        status = (reply := link.getresponse()).status
        while reply.read(MIB):
            pass
    return status


@contextlib.contextmanager
def watched(model, warm_up, *flags):
    sizes = ("--max-queued-bytes", BUDGET, "--kv-cache-memory-bytes", "8M", "--max-num-seqs", 64)
    context = ("--hf-overrides.max_position_embeddings", CONTEXT)
    sizes += ("--max-stored-response-bytes", "8M")
    with serve(model, *sizes, *context, "--num-threads", 1, *flags) as server:
        yield Watched(server, warm_up)
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def generator(tiny_llama):
    full_step = {"prompt": [5] * 300, "n": 64, "prompt_logprobs": 1, "logprobs": 1, "min_tokens": 2}
    constrained = {"messages": HELLO, "max_tokens": 1, "guided_regex": "a"}
    with watched(tiny_llama, [(TEXT, full_step), (CHAT, constrained)]) as server:
        yield server


@pytest.fixture(scope="module")
def embedder(tiny_llama):
    with watched(
        tiny_llama, [("/pooling", {"input": [5] * 2048})], "--runner", "pooling"
    ) as server:
        yield server


def called(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [*HELLO, {"role": "assistant", "tool_calls": [call]}, *HELLO]


# These share one copy among their choices, or need little, so they are served.
SERVED = {
    "allowed_token_ids, n": lambda: {"allowed_token_ids": ALL_IDS * 20, "n": 1024},
    "logit_bias, n": lambda: {"logit_bias": dict.fromkeys(ALL_IDS, 1), "n": 1024},
    "stop, n": lambda: {"stop": LONG_STOPS, "n": 1024},
    "cache_salt, prompts": lambda: {"cache_salt": "a" * 30_000_000, "prompt": ["a"] * 2048},
    "echo, n": lambda: {"prompt": "<|im_end|>" * 1000, "echo": True, "n": 1024},
    "echo, logprobs, n": lambda: {"prompt": [5] * 500, "echo": True, "logprobs": 20, "n": 64},
    "output logprobs": lambda: {"logprobs": 20, "n": 64, "max_tokens": 300, "ignore_eos": True},
}
# These would need a copy for each prompt.
REFUSED = {
    "allowed_token_ids, prompts": lambda: {"allowed_token_ids": ALL_IDS, "prompt": ["a"] * 2048},
    "stop, prompts": lambda: {"stop": LONG_STOPS, "prompt": ["a"] * 2048},
    "bad_words": lambda: {"bad_words": LONG_STOPS},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SERVED, *REFUSED])
def test_fields_that_multiply(generator, name):
    body = {"prompt": "a", "max_tokens": 1} | (SERVED | REFUSED)[name]()
    statuses = generator.send((TEXT, body), patience=300, bound=BUDGET)
    assert statuses == [200 if name in SERVED else 400]


@pytest.mark.slow
def test_json_inside_the_arguments_of_a_call(generator):
    body = {"messages": called('{"a": [' + "[]," * 10_000_000 + "1]}")}
    assert generator.send((CHAT, body), patience=300) == [400]


@pytest.mark.full
def test_images(tmp_path):
    model, small = save_idefics3(tmp_path), chat(data_url(file_of(picture(0))), model=None)
    with watched(model, [(CHAT, small)]) as server:
        for side, status in (8100, 400), (2500, 200):
            body = chat(data_url(file_of(Image.new("RGBA", (side, side)))), model=None)
            assert server.send((CHAT, body), patience=300) == [status]


@pytest.mark.slow
def test_refused_grammars_hold_up_no_other_request(generator):
    def ask(grammar):
        return generator.server.post(TEXT, {"prompt": "a", "guided_grammar": grammar}).status_code

    with ThreadPoolExecutor(16) as threads:
        slow = [threads.submit(ask, f'start: s\ns: s s | /./ | "{i}"') for i in range(16)]
        wait(slow, return_when=FIRST_COMPLETED)
        assert ask('start: "quick"') == 200
        assert sum(not each.done() for each in slow) > 8
    assert [each.result() for each in slow] == [400] * 16


def draw(rng, routes):
    route = rng.choice([*routes, *[name for name in routes if "completions" in name] * 2])
    return route, Draw(rng, route).request(*routes[route])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "routes", "count", "at_once"),
    [
        ("generator", GENERATION_ROUTES, 20, 1),
        pytest.param("generator", GENERATION_ROUTES, 400, 1, marks=pytest.mark.full),
        pytest.param("generator", GENERATION_ROUTES, 40, 6, marks=pytest.mark.full),
        pytest.param("embedder", POOLING_ROUTES, 100, 1, marks=pytest.mark.full),
    ],
)
@pytest.mark.timeout(3600)
def test_requests_drawn_from_all_fields(request, kind, routes, count, at_once):
    server, statuses = request.getfixturevalue(kind), []
    for seed in range(count):
        rng = random.Random(f"{seed} of {at_once}")
        statuses += server.send(*(draw(rng, routes) for _ in range(at_once)))
    assert {200, 400} <= set(statuses)
