"""Each limit admits what just fits, refuses what just does not, and gives its room back."""

import asyncio
import contextlib
import json
import random
import socket
from threading import Event, get_ident

import httpx
import pytest

from benchmarks.free_model import write_free_model
from benchmarks.servers import serve, wait_for
from minivllm.config.options.server_args import ServerArgs
from minivllm.server.admission import Admission, RequestContext
from minivllm.server.errors import Refusal
from minivllm.server.http.bodies import JsonMeter
from tests.server.conftest import LONG_CONTEXT, events, open_request, refusal, wait_until_idle

TEXT = "/v1/completions"
JSON = {"Content-Type": "application/json"}
GOOD = {"prompt": [5], "max_tokens": 1}
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
LIMITS = """--max-body-size 1M --max-header-size 2K --max-json-depth 5 --max-json-values 1000
--max-prompts 3 --max-n 4 --max-stops 2 --max-stop-length 6 --max-logprobs 3
--max-num-queued-reqs 8 --max-queued-bytes 5M"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_free_model(tmp_path_factory.mktemp("free"))
    return folder, "--load-format", "dummy", "--num-threads", 1, *LONG_CONTEXT


@pytest.fixture(scope="module")
def server(model):
    with serve(*model, *LIMITS.split()) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def impatient(model):
    with serve(*model, "--client-timeout", 2) as running:
        yield running
        assert "Traceback" not in running.log


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("flag", "limit", "fields"),
    [
        ("--max-json-depth", 5, lambda k: {"unknown": nested(k - 1)}),
        ("--max-json-values", 1000, lambda k: {"prompt": [5] * (k - 2)}),
        ("--max-prompts", 3, lambda k: {"prompt": ["w001"] * k}),
        ("--max-n", 4, lambda k: {"n": k}),
        ("--max-stops", 2, lambda k: {"stop": ["x"] * k}),
        ("--max-stops", 2, lambda k: {"stop_token_ids": [7] * k}),
        ("--max-stops", 2, lambda k: {"bad_words": ["w007"] * k}),
        ("--max-stop-length", 6, lambda k: {"stop": "x" * k}),
        ("--max-stop-length", 6, lambda k: {"bad_words": ["x" * k]}),
        ("--max-logprobs", 3, lambda k: {"logprobs": k}),
        ("--max-logprobs", 3, lambda k: {"prompt_logprobs": k}),
        ("--max-num-queued-reqs", 2, lambda k: {"prompt": [[5]] * k, "n": 4}),
    ],
)
def test_a_limit_is_exact_and_names_its_flag(server, flag, limit, fields):
    assert server.post(TEXT, GOOD | fields(limit)).status_code == 200
    assert flag in refusal(server.post(TEXT, GOOD | fields(limit + 1)))["message"]


@pytest.mark.parametrize("has_length", [True, False])
def test_a_body_one_byte_too_large_is_a_413(server, has_length):
    def post(size):
        data = json.dumps(GOOD).encode().ljust(size)
        return server.post(TEXT, content=data if has_length else iter([data]), headers=JSON)

    assert post(2**20).status_code == 200
    assert "--max-body-size" in refusal(post(2**20 + 1), 413)["message"]


def test_an_announced_size_is_refused_before_the_body_is_sent(server):
    with connect(server, HEAD + b"Content-Length: 9999999\r\nExpect: 100-continue\r\n\r\n") as link:
        assert link.recv(100).startswith(b"HTTP/1.1 413 ")


def test_headers_are_bounded_even_if_they_never_end(server):
    assert server.get("/health", headers={"X-Pad": "a" * 1500}).status_code == 200
    refusal(server.get("/health", headers={"X-Pad": "a" * 2048}), 431)
    refusal(server.get("/health?" + "a" * 2048), 431)
    with connect(server, HEAD + b"X-Pad: " + b"a" * 3000) as link:
        assert link.recv(100).startswith(b"HTTP/1.1 431 ")


def test_a_full_queue_is_a_429_before_any_stream_begins(server):
    body = {"prompt": [5], "n": 4, "stream": True}
    with open_request(server, TEXT, body), open_request(server, TEXT, body | {"n": 3}):
        wait_for(lambda: server.get("/load").json() == {"server_load": 2})
        # One place is left, which is enough for a large request too, or it could wait for ever.
        assert server.post(TEXT, GOOD | {"n": 4}).status_code == 200
        with open_request(server, TEXT, {"prompt": [5]}):
            wait_for(lambda: server.get("/load").json() == {"server_load": 3})
            for stream in (False, True):
                reply = server.post(TEXT, GOOD | {"stream": stream})
                assert refusal(reply, 429)["type"] == "RateLimitError"
                assert int(reply.headers["Retry-After"]) > 0
            assert server.get("/health").status_code == 200
            assert server.get("/health/ready").status_code == 200
    wait_until_idle(server)
    assert server.post(TEXT, GOOD).status_code == 200


def test_open_requests_share_one_budget_of_memory(server):
    bulky = {"prompt": [5], "unknown": "a" * 800_000}
    with open_request(server, TEXT, bulky):
        wait_for(lambda: server.get("/load").json() == {"server_load": 1})
        assert "--max-queued-bytes" in refusal(server.post(TEXT, GOOD | bulky), 429)["message"]
        assert server.post(TEXT, GOOD).status_code == 200
    wait_until_idle(server)
    assert server.post(TEXT, GOOD | bulky).status_code == 200
    costly = GOOD | {"prompt": [5] * 900, "n": 4, "prompt_logprobs": 3, "unknown": "a" * 10**6}
    costly["unknown"] += "🫠"  # which makes the whole string take four bytes per character
    assert "--max-queued-bytes" in refusal(server.post(TEXT, costly))["message"]


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_an_output_is_charged_as_it_grows(server, stream):
    body = {"prompt": [5], "n": 4, "logprobs": 3, "max_tokens": 100_000, "stream": stream}
    assert server.post(TEXT, body | {"stop": "w"}).status_code == 200
    reply = server.post(TEXT, body)
    error = events(reply.text)[-1]["error"] if stream else refusal(reply)
    assert (error["code"], error["param"]) == (400, "max_tokens")
    assert "--max-queued-bytes" in error["message"]
    wait_until_idle(server)


def test_a_full_server_cuts_off_no_output_of_ordinary_size():
    admission = Admission(ServerArgs(max_queued_bytes=6400))
    small, large = (RequestContext(admission, contextlib.ExitStack(), {}) for _ in range(2))
    large.charge(6400)
    small.charge_output(100)
    with pytest.raises(Refusal, match="429"):
        small.charge_output(1)


def test_all_outputs_together_overdraw_the_budget_by_an_eighth_at_most():
    admission = Admission(ServerArgs(max_queued_bytes=6400))
    large, last, *others = (
        RequestContext(admission, contextlib.ExitStack(), {}) for _ in range(10)
    )
    large.charge(6400)
    for small in others:
        small.charge_output(100)
    with pytest.raises(Refusal, match="429"):
        last.charge_output(1)
    large.charge(-100)
    last.charge_output(100)


def test_memory_stays_charged_while_a_thread_outlives_its_request():
    admission, began, may_end = Admission(ServerArgs(max_queued_bytes=1000)), Event(), Event()
    other = RequestContext(admission, contextlib.ExitStack(), {})

    async def request():
        with contextlib.ExitStack() as cleanup:
            (context := RequestContext(admission, cleanup, {})).enter()
            context.charge(600)
            await context.run(lambda: (began.set(), may_end.wait(), context.charge(100)), 10**5)

    async def scenario():
        task = asyncio.create_task(request())
        await asyncio.to_thread(began.wait)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(scenario())
    try:
        assert admission.num_requests == 0
        with pytest.raises(Refusal, match="429"):
            other.charge(500)
    finally:
        may_end.set()
    admission.threads.shutdown()
    other.charge(1000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", lambda text: {"messages": [called(text)], "max_tokens": 1}),
        ("/tokenize", lambda text: {"messages": [called(text)]}),
        ("/v1/responses", lambda text: {"input": [{"type": "function_call", "arguments": text}]}),
        (TEXT, lambda text: GOOD | {"guided_json": text}),
        (TEXT, lambda text: GOOD | {"structured_outputs": {"structural_tag": text}}),
    ],
)
def test_json_inside_a_string_counts_towards_the_values(impatient, route, body):
    text = '{"enum": [' + "0," * 2**21 + "0]}"
    assert "--max-json-values" in refusal(impatient.post(route, body(text)))["message"]


def called(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


@pytest.mark.full
def test_a_client_that_reads_late_gets_all_its_text_in_fewer_chunks(server):
    body = {"prompt": [5], "max_tokens": 15_000, "seed": 1, "request_id": "a" * 1000}
    url, streamed = server.url + TEXT, body | {"stream": True}
    with httpx.stream("POST", url, json=streamed, timeout=120, trust_env=False) as late:
        whole = server.post(TEXT, body).json()["choices"][0]["text"]
        texts = [event["choices"][0]["text"] for event in events(late.read().decode())]
    assert "".join(texts) == whole
    assert len(texts) < 10_000


def test_slow_senders_take_no_place_in_the_queue(server):
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(connect(server, HEAD + b"Content-Length: 50\r\n\r\n{"))
        assert server.post(TEXT, GOOD).status_code == 200


def connect(server, data):
    link = socket.create_connection(("127.0.0.1", server.port), timeout=120)
    link.sendall(data)
    return link


def read_to_the_end(link):
    data = b""
    with link, contextlib.suppress(ConnectionResetError):
        while piece := link.recv(2**16):
            data += piece
    return data


@pytest.mark.slow
def test_a_client_that_stops_sending_is_dropped(impatient):
    starts = [b"", b"\r\n", HEAD, HEAD + b"Content-Length: 50\r\n\r\n{"]
    refused = connect(impatient, HEAD + b"Content-Length: 99999999\r\n\r\n{")
    for link in [connect(impatient, start) for start in starts]:
        assert read_to_the_end(link) == b""
    assert read_to_the_end(refused).startswith(b"HTTP/1.1 413 ")


@pytest.mark.slow
def test_a_client_that_trickles_is_dropped_too(impatient):
    link = connect(impatient, HEAD + b"Content-Length: 9999999\r\n\r\n")
    with link, pytest.raises(ConnectionError):
        wait_for(lambda: not link.send(b" "))


@pytest.mark.parametrize("logprobs", [None, 20])
@pytest.mark.full
def test_a_client_that_stops_reading_is_dropped_and_one_that_waits_is_not(impatient, logprobs):
    stalled = {"prompt": [5], "logprobs": logprobs, "stream": True, "request_id": "a" * 1000}
    with open_request(impatient, TEXT, {"prompt": [5], "n": 2}):
        with open_request(impatient, TEXT, stalled):
            wait_for(lambda: impatient.metric("num_requests_running") == 3)
            assert impatient.post(TEXT, GOOD).status_code == 200
            wait_for(lambda: impatient.metric("num_requests_running") < 3, timeout=300)
        assert impatient.metric("num_requests_running") == 2
    wait_until_idle(impatient)


def test_huge_work_holds_up_neither_the_event_loop_nor_lesser_work():
    async def scenario():
        context, may_end = (
            RequestContext(Admission(ServerArgs()), contextlib.ExitStack(), {}),
            Event(),
        )
        huge = [asyncio.ensure_future(context.run(may_end.wait, 10**7)) for _ in range(20)]
        await asyncio.sleep(0)
        try:
            assert await context.run(get_ident, 100) == get_ident()
            assert await asyncio.wait_for(context.run(get_ident, 10**5), 120) != get_ident()
        finally:
            may_end.set()
        assert all(await asyncio.gather(*huge))

    asyncio.run(scenario())


def depth_and_values(value):
    items = [*value.values()] if isinstance(value, dict) else value
    if not isinstance(items, list):
        return 0, 0
    inner = [depth_and_values(item) for item in items] or [(0, 0)]
    return 1 + max(depth for depth, _ in inner), sum(1 + count for _, count in inner)


def test_the_meter_measures_json_however_it_is_cut():
    rng = random.Random(0)

    def text():
        return "".join(rng.choices('"\\[]{},:\né', k=rng.randint(0, 5)))

    def value(depth):
        kind = rng.randrange(4 if depth else 2)
        items = [value(depth - 1) for _ in range(rng.randint(0, 3))] if kind > 1 else []
        return [text(), 1.5, items, {text(): item for item in items}][kind]

    for _ in range(2000):
        document = [value(5)]
        data, meter = json.dumps(document, ensure_ascii=rng.random() < 0.5).encode(), JsonMeter()
        while data:
            cut = rng.randint(0, 6)
            meter.feed(data[:cut])
            data = data[cut:]

        assert (meter.max_depth, meter.num_values) == depth_and_values(document)


@pytest.mark.parametrize("is_escaped", [False, True])
@pytest.mark.parametrize(("text", "width"), [("a", 1), ("a龜", 2), ("a龜🫠", 4)])
def test_the_meter_finds_how_wide_python_stores_the_text(text, width, is_escaped):
    meter = JsonMeter()
    for byte in json.dumps([text], ensure_ascii=is_escaped).encode():
        meter.feed(bytes([byte]))
    assert meter.width == width
