"""A real server and model, whose core is killed and frozen under sixteen streams."""

import asyncio
import json
import signal

import aiohttp
import psutil
import pytest

from benchmarks.servers import serve

OPTIONS = [
    {},
    {"n": 3, "top_p": 0.9},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.3},
    {"echo": True, "top_k": 40},
    {"stop": [" the end of all things", "e\0"], "min_p": 0.02},  # text is held back
    {"temperature": 0},
]
NUM_STREAMS = 16
NUM_CHOICES = sum(OPTIONS[i % len(OPTIONS)].get("n", 1) for i in range(NUM_STREAMS))


class Stream:
    """All that a client is told, but for how it was cut into events."""

    def __init__(self, number, max_tokens):
        self.body = {
            "prompt": f"Story {number}. " + "Once upon a time, " * (1 + number % 5),
            "seed": number,
            "max_tokens": max_tokens,
            "ignore_eos": True,
            "logprobs": 2,
            "stream": True,
            "stream_options": {"include_usage": True},
        } | OPTIONS[number % len(OPTIONS)]
        self.told = {}
        self.is_done = False

    async def read(self, session):
        async with session.post("/v1/completions", json=self.body) as reply:
            assert reply.status == 200
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    self._take(json.loads(line.removeprefix(b"data: ")))
        self.is_done = True
        return self.told

    def _take(self, event):
        assert "error" not in event
        if usage := event.get("usage"):
            self.told["usage"] = (usage["prompt_tokens"], usage["completion_tokens"])
        for choice in event["choices"]:
            parts = (choice["logprobs"] or {}) | {"text": choice["text"]}
            parts["ends"] = [choice["finish_reason"]] if choice["finish_reason"] else []
            for name in ("text", "ends", "tokens", "token_logprobs", "top_logprobs"):
                self.told.setdefault((choice["index"], name), []).extend(parts.get(name, ()))

    @property
    def num_tokens(self):
        return len(self.told.get((0, "tokens"), ()))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def run_streams(server, max_tokens, faults=""):
    """K kills and S stops a core that every stream has heard from. k and s do not wait for it."""
    streams = [Stream(number, max_tokens) for number in range(NUM_STREAMS)]
    parent, struck = psutil.Process(server.process.pid), set()

    async def disturb():
        for fault in faults:
            await until(lambda: set(parent.children()) - struck)
            (core,) = set(parent.children()) - struck
            if fault.isupper():
                before = {stream: stream.num_tokens for stream in streams}
                await until(lambda b=before: all(s.num_tokens > b[s] for s in streams))
            assert not any(stream.is_done for stream in streams)
            core.send_signal(signal.SIGKILL if fault in "Kk" else signal.SIGSTOP)
            struck.add(core)

    timeout = aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(server.url, timeout=timeout, read_bufsize=2**22) as session:
        *told, _ = await asyncio.gather(*(stream.read(session) for stream in streams), disturb())
    return told


def check_chaos(model, max_tokens, faults):
    flags = ("--max-core-restarts", 30, "--core-freeze-timeout", 1, "--max-model-len", 1024)
    with serve(model, *flags) as server:
        disturbed = asyncio.run(run_streams(server, max_tokens, faults))
        assert server.metric("engine_core_restarts_total") == len(faults)
        assert server.metric("generation_tokens_total") == NUM_CHOICES * max_tokens
        assert server.log.count("was stopped") == faults.lower().count("s")
        assert len(server.processes()) == 2

        undisturbed = asyncio.run(run_streams(server, max_tokens))
        assert server.metric("engine_core_restarts_total") == len(faults)

    assert disturbed == undisturbed
    assert all(len(told[0, "token_logprobs"]) >= max_tokens for told in disturbed)
    assert len({"".join(told[0, "text"]) for told in disturbed}) == NUM_STREAMS


@pytest.mark.slow
def test_streams_outlive_four_faults(tiny_llama):
    check_chaos(tiny_llama, 200, "sKkS")


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_streams_outlive_twenty_faults(smollm):
    check_chaos(smollm, 100, "sKSKKkSKSSKsKSKKSKSK")
