"""Restarts and blame, with real processes around the fake worker. See rig/sitecustomize.py."""

import asyncio
import json
import signal
import time

import psutil
import pytest
import uvloop

from benchmarks.servers import serve
from minivllm import AsyncEngineArgs, ConfigError, EngineDeadError, SamplingParams
from minivllm.engine.supervision import core_client, wire
from minivllm.sampling_params import RequestOutputKind
from tests.core.fake import next_token
from tests.engine.conftest import RIGGED_PATH

LENGTH = 40


def run(coroutine):
    return uvloop.run(asyncio.wait_for(coroutine, 120))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def undisturbed(first, choice=0, stop=None):
    tokens = [first, 1, 2]
    while len(tokens) < 3 + LENGTH and (len(tokens) == 3 or tokens[-1] != stop):
        tokens.append(next_token(tokens, choice))
    return tokens[3:]


async def add(engine, first, fault=None, **fields):
    params = SamplingParams(max_tokens=LENGTH, output_kind=RequestOutputKind.DELTA, **fields)
    prompt = {"prompt_token_ids": [first, 1, 2], "cache_salt": fault}
    return await engine.add_request(f"request {first}", prompt, params)


async def read(stream, index=0):
    """The tokens and the finish reason of one choice."""
    parts = [c async for output in stream for c in output.outputs if c.index == index]
    return [token for part in parts for token in part.token_ids], parts[-1].finish_reason


async def generate(engine, faults):
    streams = [await add(engine, first, fault) for first, fault in enumerate(faults)]
    return [await read(stream) for stream in streams]


def all_well(count):
    return [(undisturbed(first), "length") for first in range(count)]


def metric(engine, name, **labels):
    labels |= {"model_name": "m", "engine": "0"}
    return engine.metrics.registry.get_sample_value(f"vllm:{name}", labels)


def restarts(engine):
    causes = ("killed", "crashed", "frozen")
    counts = {cause: metric(engine, "engine_core_restarts_total", cause=cause) for cause in causes}
    return {cause: count for cause, count in counts.items() if count}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "index", "cause", "overlap"),
    [
        ("raise", 0, "crashed", False),
        ("raise", 20, "crashed", True),
        ("segfault", 20, "crashed", False),
        ("block", 20, "frozen", False),
        ("spin", 3, "frozen", False),
    ],
)
def test_request_that_crashes_the_core_twice_fails_alone(
    start_rigged, fault, index, cause, overlap
):
    timeouts = {"block": {"core_freeze_timeout": 0.4}, "spin": {"core_step_timeout": 0.8}}
    engine = start_rigged(async_scheduling=overlap, **timeouts.get(fault, {}))

    results = run(generate(engine, [None, f"{fault}@{index}", None, None]))

    tokens, reason = results.pop(1)
    assert reason == "error"
    assert tokens == undisturbed(1)[: len(tokens)]
    assert index - overlap <= len(tokens) <= index
    assert results == [result for first, result in enumerate(all_well(4)) if first != 1]
    assert restarts(engine) == {cause: 2}
    assert metric(engine, "request_success_total", finished_reason="error") == 1
    assert metric(engine, "generation_tokens_total") == 3 * LENGTH + len(tokens)


def test_two_culprits_are_both_found(start_rigged):
    results = run(generate(start_rigged(), ["raise@5", None, "exit@25", None]))

    assert [reason for _, reason in results] == ["error", "length", "error", "length"]
    assert results[1::2] == all_well(4)[1::2]


def test_crash_that_does_not_come_again_fails_nobody(start_rigged):
    engine = start_rigged()

    assert run(generate(engine, [None, "raise@9 once", None])) == all_well(3)
    assert restarts(engine) == {"crashed": 1}


def test_kills_and_stops_from_outside_blame_nobody_even_on_trial(start_rigged):
    engine = start_rigged(core_freeze_timeout=0.4)
    faults = "raise@5 once,kill@6 once,stop@7 once,kill@8 once"

    assert run(generate(engine, [faults])) == all_well(1)
    assert restarts(engine) == {"crashed": 1, "killed": 2, "frozen": 1}


@pytest.mark.slow
def test_slow_step_is_no_freeze_and_neither_is_a_pause_of_the_front_end(start_rigged):
    engine = start_rigged(core_freeze_timeout=0.4)

    async def main():
        assert await generate(engine, ["slow@3,slow child@4"]) == all_well(1)
        stream = await add(engine, 0)
        time.sleep(0.6)
        assert await read(stream) == all_well(1)[0]

    run(main())
    assert restarts(engine) == {}


def test_choices_resume_apart_and_the_prompt_is_reported_once(start_rigged):
    engine = start_rigged()
    stop = 2
    expected = [undisturbed(3, choice, stop) for choice in range(4)]
    shortest, *_, longest = sorted(map(len, expected))
    assert len(expected[0]) + 2 < longest  # so the choice that the others fork from ends early
    faults = f"kill@0 once,kill@{shortest + 1} once,kill@{longest - 1} once"

    async def main():
        stream = await add(engine, 3, faults, n=4, stop_token_ids=[stop], prompt_logprobs=0)
        return [output async for output in stream]

    outputs = run(main())

    for index, tokens in enumerate(expected):
        parts = [c for output in outputs for c in output.outputs if c.index == index]
        assert [token for part in parts for token in part.token_ids] == tokens
        assert sum(part.finished() for part in parts) == 1
    assert [len(o.prompt_logprobs) for o in outputs if o.prompt_logprobs] == [3]
    assert restarts(engine) == {"killed": 3}
    assert metric(engine, "prompt_tokens_total") == 3


def test_during_a_restart_requests_come_and_go_and_a_second_kill_is_survived(
    start_rigged, monkeypatch
):
    engine = start_rigged()
    sent, send = [], core_client.CoreClient.send
    monkeypatch.setattr(core_client.CoreClient, "send", lambda c, m: sent.append(m) or send(c, m))

    async def main():
        first = engine._core.client.process
        first.send_signal(signal.SIGSTOP)
        stays, leaves = await add(engine, 0), await add(engine, 50)
        call = asyncio.create_task(engine.reset_prefix_cache())
        first.kill()
        await until(lambda: engine._core.client.process is not first)
        second = engine._core.client.process
        second.send_signal(signal.SIGSTOP)
        sent.clear()

        assert not engine.is_ready
        await engine.check_health()
        leaves.abort()
        assert await read(leaves) == ([], "abort")
        comes = await add(engine, 1)
        assert engine.num_waiting_requests == metric(engine, "num_requests_waiting") == 2
        assert metric(engine, "request_success_total", finished_reason="abort") == 1
        second.kill()

        assert [await read(stays), await read(comes)] == all_well(2)
        assert await call is True

    run(main())
    assert engine.is_ready
    assert [m.request.prompt_token_ids[0] for m in sent if isinstance(m, wire.Add)] == [0, 1]


def test_writer_that_raises_fails_its_own_reader(start_rigged):
    engine = start_rigged()

    async def main():
        stream = await add(engine, 0, "kill@20 once")  # so that it cannot end in one turn
        with pytest.raises(ZeroDivisionError):
            await stream.relay_text(lambda text: 1 / 0)
        assert await generate(engine, [None]) == all_well(1)

    run(main())


def test_relayed_stream_goes_on_across_a_restart(start_rigged):
    engine = start_rigged()

    async def main():
        stream = await add(engine, 0, "kill@20 once")
        await stream.relay_text(lambda text: True)
        return await read(stream)

    assert run(main()) == all_well(1)[0]
    assert restarts(engine) == {"killed": 1}


def test_idle_core_is_replaced_between_event_loops_and_nothing_leaks(start_rigged):
    engine = start_rigged()
    counts = []
    for _ in range(3):
        engine._core.client.process.kill()
        assert run(generate(engine, [None])) == all_well(1)
        counts.append((psutil.Process().num_fds(), len(psutil.Process().children())))

    assert restarts(engine) == {"killed": 3}
    assert counts[2] <= counts[1]


def test_new_core_is_told_the_standing_calls_before_requests_resume(start_rigged):
    engine = start_rigged(max_core_restarts=2)
    engine._core.standing_calls["cache"] = ("reset_prefix_cache", [])
    assert run(generate(engine, ["kill@3 once"])) == all_well(1)

    engine._core.standing_calls["cache"] = ("reset_prefix_cache", ["too", "many"])
    with pytest.raises(EngineDeadError, match="Cannot restore EngineCore"):
        run(generate(engine, ["kill@4 once"]))


def test_core_that_cannot_start_again_ends_the_engine_with_the_cause(start_rigged, rigged_model):
    engine = start_rigged(max_core_restarts=2)
    (rigged_model / "broken").touch()

    with pytest.raises(EngineDeadError, match=r"weights are gone.*2 times.*--max-core-restarts"):
        run(generate(engine, ["kill@3"]))

    assert engine.errored
    assert not engine.is_ready


def test_refusal_to_start_a_process_is_tried_again(start_rigged, monkeypatch):
    engine = start_rigged(core_freeze_timeout=2)
    errors, spawn = [OSError(24, "Too many open files")], core_client.connect_child

    def refuse_once(*args, **options):
        if errors:
            raise errors.pop()
        return spawn(*args, **options)

    monkeypatch.setattr(core_client, "connect_child", refuse_once)

    assert run(generate(engine, ["kill@3 once"])) == all_well(1)
    assert not errors


def test_count_of_restarts_starts_again_after_a_healthy_spell(start_rigged, monkeypatch):
    monkeypatch.setattr("minivllm.ipc.restarts.HEALTHY_SECONDS", 0)
    engine = start_rigged(max_core_restarts=1)

    assert run(generate(engine, ["kill@3 once,kill@6 once,kill@9 once"])) == all_well(1)


@pytest.mark.slow
def test_culprits_use_up_the_bound_only_while_nothing_else_succeeds(start_rigged):
    engine = start_rigged(max_core_restarts=3)

    for _ in range(2):
        assert run(generate(engine, ["raise@0"])) == [([], "error")]
        assert run(generate(engine, [None])) == all_well(1)
    for _ in range(2):
        assert run(generate(engine, ["raise@0"])) == [([], "error")]
    with pytest.raises(EngineDeadError, match="--max-core-restarts"):
        run(generate(engine, [None]))


@pytest.mark.slow
def test_past_the_bound_streams_end_in_an_error_health_is_503_and_the_server_exits(rigged_model):
    flags = ("--skip-tokenizer-init", "--max-core-restarts", 2)
    with serve(rigged_model, *flags, env={"PYTHONPATH": ":".join(RIGGED_PATH)}) as server:
        body = {"prompt": [5], "stream": True, "cache_salt": "kill@3"}
        *_, error, done = server.post("/v1/completions", body).text.split("\n\n")[:-1]

        assert json.loads(error.removeprefix("data: "))["error"]["code"] == 503
        assert done == "data: [DONE]"
        assert server.get("/health").status_code == 503
        assert server.metric("engine_core_restarts_total") == 2
        assert server.process.wait(120) == 1
        assert "--max-core-restarts" in server.log
        assert server.processes() == []


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf")])
def test_timeout_that_is_no_time_is_refused(rigged_model, seconds):
    with pytest.raises(ConfigError, match="--core-freeze-timeout must be above 0"):
        AsyncEngineArgs(rigged_model, core_freeze_timeout=seconds).create_engine_config()
