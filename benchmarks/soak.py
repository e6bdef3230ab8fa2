"""Keep a server under mixed load for a long time, and check that nothing fails, hangs or leaks.

The KV cache is so small that requests are preempted. A tenth of the requests are invalid, and a
fifth of the clients hang up. Linux only. The exit status is 1 if a check fails.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import aiohttp

from benchmarks.servers import SERVE, Server, running, tiny_model

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
FLAGS = ("--max-model-len", 256, "--num-gpu-blocks-override", 48, "--disable-uvicorn-access-log")
HANG_SECONDS = 300
WORDS = ["the", "sea", "and", "a", "naïve", "cat", "of", "龜", "walks", "🫠", "12", "home", "\n"]
INVALID: list[dict[str, Any]] = [
    {"temperature": -1},
    {"n": 10**6},
    {"seed": 2**64},
    {"logit_bias": {"-1": 1}},
    {"stop": "\ud800"},
    {"max_tokens": "many"},
    {"model": "another"},
    {"user": json.loads("[" * 200 + "]" * 200)},
    {"prompt": "word " * 400, "messages": [{"role": "user", "content": "word " * 400}]},
    {"prompt": [[5], [10**9]], "messages": []},
]


@dataclass
class Results:
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    samples: list[list[tuple[int, int]]] = field(default_factory=list)  # per process: memory, files
    checks: list[tuple[str, bool]] = field(default_factory=list)


def soak(seconds: float, num_clients: int, pause: float, seed: int) -> Results:
    results = Results()
    with tiny_model() as model, running([*SERVE, *model, *FLAGS]) as server:
        files_before = _settled_files(server)
        asyncio.run(_load(server, results, seconds, num_clients, pause, seed))
        files_after = _settled_files(server)
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        left = [server.get("/load").json()["server_load"], *map(server.metric, gauges)]
        preemptions = server.metric("num_preemptions_total")
        tokens = server.metric("generation_tokens_total")
        log = server.log
    results.checks = [
        (f"Requests: {dict(results.outcomes)}; {tokens:,.0f} tokens", len(results.outcomes) == 3),
        (f"5xx, hangs and wrong replies: {dict(results.faults) or 0}", not results.faults),
        (f"Tracebacks in the log: {log.count('Traceback')}", "Traceback" not in log),
        (f"Preemptions: {preemptions:,.0f}", preemptions > 0),
        (f"Open, running and waiting requests and KV in use afterwards: {left}", not any(left)),
        (
            f"Descriptors before and after: {files_before}, {files_after}",
            files_after == files_before,
        ),
    ]
    return results


def flatness(samples: list[list[tuple[int, int]]], num_clients: int) -> list[tuple[str, bool]]:
    """Compares the medians of the first and the last fifth of the second half."""
    half, fifth, checks = samples[len(samples) // 2 :], max(1, len(samples) // 10), []
    for number, name in enumerate(("API process", "Core")):
        (memory, files), (later_memory, later_files) = (
            [median(sample[number][kind] for sample in part) for kind in (0, 1)]
            for part in (half[:fifth], half[-fifth:])
        )
        line = (
            f"{name}, second half: {memory / 2**20:.1f} to {later_memory / 2**20:.1f} MiB, "
            f"{files:.0f} to {later_files:.0f} descriptors"
        )
        # A client that has just hung up has no connection, so the count wavers.
        is_flat = later_memory <= 1.01 * memory and later_files <= files + num_clients / 10
        checks.append((line, is_flat))
    return checks


async def _load(
    server: Server, results: Results, seconds: float, num_clients: int, pause: float, seed: int
) -> None:
    end = time.monotonic() + seconds

    async def client(rng: random.Random) -> None:
        timeout = aiohttp.ClientTimeout(total=HANG_SECONDS)
        async with aiohttp.ClientSession(server.url, timeout=timeout) as session:
            while time.monotonic() < end:
                try:
                    results.outcomes[await _one_request(session, rng)] += 1
                except (TimeoutError, AssertionError, aiohttp.ClientError) as error:
                    results.faults[f"{type(error).__name__}: {error}"[:200]] += 1
                # Clients wake together, so that even a paced run overfills the cache.
                if pause:
                    await asyncio.sleep(pause - time.monotonic() % pause)

    async def watch() -> None:
        processes = server.processes()
        while time.monotonic() < end:
            results.samples.append([(p.memory_info().rss, p.num_fds()) for p in processes])
            await asyncio.sleep(seconds / 500)

    await asyncio.gather(
        watch(), *(client(random.Random(f"{seed} {i}")) for i in range(num_clients))
    )


async def _one_request(session: aiohttp.ClientSession, rng: random.Random) -> str:
    route, body = _random_request(rng)
    if (luck := rng.random()) < 0.1:
        async with session.post(route, json=body | rng.choice(INVALID)) as reply:
            assert reply.status in (400, 404), f"status {reply.status} for an invalid request"
            assert (await reply.json())["error"]["message"], "a refusal with no message"
        return "refused"
    if luck < 0.3:  # while it is sent, queued, prefilled or decoded
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(_complete(session, route, body), 10 ** rng.uniform(-3, 0.5))
            return "completed"
        return "hung up"
    await _complete(session, route, body)
    return "completed"


async def _complete(session: aiohttp.ClientSession, route: str, body: dict[str, Any]) -> None:
    async with session.post(route, json=body) as reply:
        assert reply.status == 200, f"status {reply.status}"
        data = await reply.read()
    events = [data]
    if body["stream"]:
        *events, done, _ = (block.removeprefix(b"data: ") for block in data.split(b"\n\n"))
        assert done == b"[DONE]", "a stream with no end"
    last = json.loads(events[-1])
    assert "usage" in last, f"the reply ended with {last}"
    expected = body["max_tokens"] * body["n"] * (len(body["prompt"]) if route == TEXT else 1)
    assert last["usage"]["completion_tokens"] == expected, "a wrong number of tokens"


def _random_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    def text() -> str:  # some share a prefix, for the prefix cache
        return "Once upon a time, " * rng.choice([0, 8]) + " ".join(
            rng.choices(WORDS, k=rng.randint(1, 20))
        )

    body: dict[str, Any] = {"max_tokens": rng.randint(1, 40), "ignore_eos": True}
    body |= {"n": rng.choice([1, 1, 1, 1, 3]), "stream": rng.random() < 0.6}
    body |= rng.choice([{}, {"top_k": 20}, {"presence_penalty": 1}, {"stop": "never said"}])
    if body["stream"]:
        body["stream_options"] = {"include_usage": True}
    logprobs = rng.random() < 0.2
    if rng.random() < 0.5:
        return CHAT, body | {
            "messages": [{"role": "user", "content": text()}],
            "logprobs": logprobs,
        }
    prompts = [text() for _ in range(rng.choice([1, 1, 1, 2]))]
    return TEXT, body | {"prompt": prompts, "logprobs": 2 if logprobs else None}


def _settled_files(server: Server) -> list[int]:
    """The descriptors of each process, once it has closed the connections that have ended."""
    server.post(TEXT, {"prompt": "Hi", "max_tokens": 1})
    for _ in range(300):
        time.sleep(0.1)
        ports = [each.laddr.port for each in server.processes()[0].net_connections("tcp")]
        if ports.count(server.port) == 1:  # the one that listens
            break
    return [process.num_fds() for process in server.processes()]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="default: %(default)s")
    parser.add_argument("--clients", type=int, default=256, help="default: %(default)s")
    parser.add_argument(
        "--pause", type=float, default=0, help="clients send in waves, this many seconds apart"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    results = soak(60 * args.minutes, args.clients, args.pause, args.seed)
    checks = results.checks + flatness(results.samples, args.clients)
    for line, passed in checks:
        print("pass" if passed else "FAIL", line)
    return 0 if all(passed for _, passed in checks) else 1


if __name__ == "__main__":
    sys.exit(main())
