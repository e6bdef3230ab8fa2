"""The router in front of mock instances, which fail on cue."""

import asyncio
import contextlib

import aiohttp
import pytest
from aiohttp import web

from minivllm.config.options.server_args import ServerArgs
from minivllm.engine.kv_transfer_params import for_prompt, for_reply
from minivllm.server import pd_router as router


class Mock:
    """Answers with its name and what it was sent, unless `act` is replaced."""

    def __init__(self, name):
        self.name, self.bodies, self.is_silent = name, [], False
        self.began, self.left = asyncio.Event(), asyncio.Event()

    async def handle(self, request):
        if self.is_silent:
            await asyncio.Event().wait()
        if request.path == "/health/ready":
            return web.Response()
        self.bodies.append(await request.json() if request.can_read_body else None)
        return await self.act(request)

    async def act(self, request):
        return web.json_response({"by": self.name, "kv_transfer_params": {"from": self.name}})

    async def hang(self, request):
        self.began.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.left.set()

    async def stream(self, request):
        await (reply := web.StreamResponse()).prepare(request)
        await reply.write(b"first")
        self.transport = request.transport
        await self.hang(request)

    def refuse(self, status):
        async def act(request):
            return web.json_response({"by": self.name}, status=status, headers={"Retry-After": "1"})

        self.act = act


async def listen(app, stack):
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    stack.push_async_callback(runner.cleanup)
    return f"http://127.0.0.1:{runner.addresses[0][1]}"


def routed(test):
    """Runs the test with a client of the router, two prefill mocks and two decode mocks."""

    async def run():
        async with contextlib.AsyncExitStack() as stack:
            mocks, urls = [Mock(name) for name in ("p0", "p1", "d0", "d1")], []
            for mock in mocks:
                (app := web.Application()).router.add_route("*", "/{path:.*}", mock.handle)
                mock.stack = await stack.enter_async_context(contextlib.AsyncExitStack())
                urls.append(await listen(app, mock.stack))
            url = await listen(
                router.PrefillDecodeRouter(urls[:2], urls[2:], ServerArgs(max_body_size=1000)).app,
                stack,
            )
            client = await stack.enter_async_context(aiohttp.ClientSession(url))
            await asyncio.wait_for(test(client, *mocks), 60)

    return lambda: asyncio.run(run())


async def post(client, body=None, path="/v1/completions"):
    async with client.post(path, json=body or {"prompt": "a"}) as reply:
        return reply.status, (await reply.json()).get("by")


@routed
async def test_the_two_requests_and_their_balance(client, p0, p1, d0, d1):
    body = {"prompt": "a", "stream": True, "n": 2, "max_tokens": 9, "min_tokens": 5, "seed": 2**63}
    assert [await post(client, body) for _ in range(4)] == [(200, "d0"), (200, "d1")] * 2
    asked = {"do_remote_decode": True}
    first = {"prompt": "a", "max_tokens": 1, "seed": 2**63, "kv_transfer_params": asked}
    assert p0.bodies == p1.bodies == [first] * 2
    assert d1.bodies == [body | {"kv_transfer_params": {"from": "p1"}}] * 2

    d0.act = d0.stream
    async with client.post("/v1/completions", json=body):
        assert [await post(client) for _ in range(3)] == [(200, "d1")] * 3


@routed
async def test_an_offer_to_upgrade_keeps_the_body(client, p0, p1, d0, d1):
    """`curl --http2` sends these headers. The body may come with them or after them."""
    async with client.get("/health") as reply:
        reader, writer = await asyncio.open_connection("127.0.0.1", reply.url.port)
    head = b"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    head += b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    sized, chunked = b"Content-Length: 8\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n"
    for first, second in [
        (sized + b'{"a": 1}', b""),
        (sized, b'{"a": 1}'),
        (chunked + b'8\r\n{"a": 1}\r\n', b"0\r\n\r\n"),
    ]:
        writer.write(head + first)
        await asyncio.sleep(0.05)
        writer.write(second)
        assert (await reader.readuntil(b"}}")).startswith(b"HTTP/1.1 200 ")
    writer.close()
    assert d0.bodies + d1.bodies == [{"a": 1}] * 3


@routed
async def test_a_foreign_host_name_reaches_no_instance(client, p0, p1, d0, d1):
    async with client.post("/v1/completions", json={}, headers={"Host": "page.test"}) as reply:
        assert (reply.status, p0.bodies + p1.bodies + d0.bodies + d1.bodies) == (403, [])


@routed
async def test_what_needs_no_prefill(client, p0, p1, d0, d1):
    await post(client, {"input": "a"}, "/v1/embeddings")
    await post(client, {"previous_response_id": "resp_1"}, "/v1/responses")
    await post(client, {"prompt_logprobs": 0})
    await post(client, {"echo": True, "logprobs": 0})
    assert (p0.bodies + p1.bodies, len(d0.bodies + d1.bodies)) == ([], 4)
    assert await post(client, {"prompt": "a" * 1000}) == (413, None)
    assert await post(client, path="/v1/load_lora_adapter") == (400, None)


@routed
async def test_dead_instances_are_skipped(client, p0, p1, d0, d1):
    await p0.stack.aclose()
    await d0.stack.aclose()
    assert await post(client) == (200, "d1")
    await p1.stack.aclose()
    assert await post(client) == (200, "d1")
    assert [body.get("kv_transfer_params") for body in d1.bodies] == [{"from": "p1"}, None]
    assert (await client.get("/health")).status == 200
    await d1.stack.aclose()
    assert await post(client) == (503, None)
    while (await client.get("/health")).status != 503:
        await asyncio.sleep(0.02)


@routed
async def test_a_refusal_is_tried_elsewhere_and_then_passed_on(client, p0, p1, d0, d1):
    p0.refuse(429)
    d0.refuse(429)
    assert await post(client) == (200, "d1")
    assert d1.bodies[-1]["kv_transfer_params"] == {"from": "p1"}
    d1.refuse(429)
    async with client.post("/v1/completions", json={}) as reply:
        assert (reply.status, reply.headers["Retry-After"]) == (429, "1")


@routed
async def test_a_stored_response_is_found_on_any_decoder(client, p0, p1, d0, d1):
    d0.refuse(404)
    for _ in range(2):
        assert (await (await client.get("/v1/responses/resp_1")).json())["by"] == "d1"
    d1.refuse(404)
    assert (await client.get("/v1/responses/resp_1")).status == 404


@routed
async def test_a_disconnect_reaches_the_instance(client, p0, p1, d0, d1):
    p0.act, d0.act = p0.hang, d0.stream
    request = asyncio.create_task(post(client))
    await p0.began.wait()
    request.cancel()
    await p0.left.wait()
    assert not d0.bodies + d1.bodies

    reply = await client.post("/v1/completions", json={})
    assert await reply.content.readany() == b"first"
    reply.close()
    await d0.left.wait()


@routed
async def test_a_stream_that_is_cut_does_not_look_whole(client, p0, p1, d0, d1):
    d0.act = d0.stream
    async with client.post("/v1/completions", json={}) as reply:
        assert await reply.content.readany() == b"first"
        d0.transport.abort()
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()


def test_a_frozen_instance_is_given_up_and_taken_back(monkeypatch):
    monkeypatch.setattr(router, "PROBE_SECONDS", 0.02)
    monkeypatch.setattr(router, "PROBE_TIMEOUT_SECONDS", 0.5)

    async def test(client, p0, p1, d0, d1):
        p0.is_silent = d0.is_silent = True
        assert await post(client) == (200, "d1")
        p0.is_silent = d0.is_silent = False
        while await (await client.get("/health")).json() != {"prefill": 2, "decode": 2}:
            await asyncio.sleep(0.02)

    routed(test)()


def test_prompts_on_different_replicas_keep_their_sources():
    each = [{"remote_workers": ["a"]}, {"remote_workers": ["b"]}]
    assert [for_prompt(for_reply(each), number) for number in (0, 1)] == each


def test_a_bad_url_is_refused(capsys):
    with pytest.raises(SystemExit):
        router.main(["--prefill", "ftp://127.0.0.1", "--decode", "127.0.0.1:1"])
    assert "is not a URL like" in capsys.readouterr().err
