"""Replicas behind one AsyncLLM: around the fake worker, then with a tiny model."""

import asyncio
import itertools
import os
import re
import shutil
import signal

import aiohttp
import grpc
import psutil
import pytest
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from benchmarks.servers import GRPC_READY, serve, wait_for
from minivllm import (
    AsyncEngineArgs,
    AsyncLLM,
    ConfigError,
    EngineDeadError,
    RequestError,
    SamplingParams,
)
from minivllm.engine.supervision.supervisor import CorePhase
from minivllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from tests.engine.conftest import RIGGED_PATH, rigged_model, start_rigged  # noqa: F401
from tests.engine.supervision.test_chaos import NUM_CHOICES, NUM_STREAMS, Stream
from tests.engine.supervision.test_recovery import LENGTH, all_well, read, run, undisturbed, until
from tests.executor.test_multiproc import is_gone, workers_below
from tests.generation import bits
from tests.lora.adapters import save_adapter
from tests.worker.weights.conftest import new, old, tensors_of  # noqa: F401

# ruff: noqa: F811


async def add(engine, first, fault=None, rank=None, **fields):
    params = SamplingParams(max_tokens=LENGTH, output_kind=RequestOutputKind.DELTA, **fields)
    prompt = {"prompt_token_ids": [first, 1, 2], "cache_salt": fault}
    return await engine.add_request("r", prompt, params, data_parallel_rank=rank)


async def generate(engine, faults, rank=None):
    streams = [await add(engine, first, fault, rank) for first, fault in enumerate(faults)]
    return [await read(stream) for stream in streams]


def by_rank(engine, name, **labels):
    totals = [0] * len(engine.infos)
    for metric in engine.get_metrics():
        if metric.name == f"vllm:{name}" and labels.items() <= metric.labels.items():
            totals[int(metric.labels["engine"])] += getattr(metric, "count", None) or getattr(
                metric, "value", 0
            )
    return totals


def replica(engine, rank):
    return engine._core.supervisors[rank]


async def take_down(engine, rank):
    """Kill its core, and hold the next one back. Returns that one's process."""
    before = replica(engine, rank).client
    before.kill()
    await until(lambda: replica(engine, rank).client is not before)
    (process := replica(engine, rank).client.process).send_signal(signal.SIGSTOP)
    assert replica(engine, rank).phase is CorePhase.LOADING
    return process


async def bring_back(engine, rank, process):
    process.send_signal(signal.SIGCONT)
    await until(lambda: replica(engine, rank).phase is CorePhase.SERVING)


def test_requests_are_spread_or_pinned_and_counted_by_engine(start_rigged):
    engine = start_rigged(data_parallel_size=2)

    async def main():
        assert await generate(engine, [None] * 4) == all_well(4)
        assert await generate(engine, [None] * 3, rank=1) == all_well(3)
        (await add(engine, 0, rank=0)).abort()
        await generate(engine, [None], rank=1)
        for rank in (2, -1, "1", True):
            with pytest.raises(RequestError, match="data_parallel_rank must be from 0 to 1"):
                await add(engine, 0, rank=rank)

    run(main())
    assert by_rank(engine, "generation_tokens") == [2 * LENGTH, 6 * LENGTH]
    assert by_rank(engine, "time_to_first_token_seconds") == [2, 6]
    assert by_rank(engine, "request_success", finished_reason="abort") == [1, 0]
    processes = [each.client.process for each in engine._core.supervisors]
    engine.shutdown()
    assert engine.errored
    assert all(process.poll() is not None for process in processes)


def test_streams_go_on_while_their_replica_is_still_down(start_rigged):
    engine = start_rigged(data_parallel_size=2)

    async def main():
        plain, several = await add(engine, 0, "stop@20 once", 0), await add(engine, 1, rank=0, n=2)
        core = psutil.Process(replica(engine, 0).client.pid)
        await until(lambda: core.status() == psutil.STATUS_STOPPED)
        held = await take_down(engine, 0)
        assert await read(plain) == all_well(1)[0]
        assert await read(several, 1) == (undisturbed(1, choice=1), "length")
        assert await generate(engine, [None], rank=0) == all_well(1)
        assert await engine.reset_prefix_cache()
        assert engine.is_ready
        assert by_rank(engine, "num_requests_running") == by_rank(engine, "num_requests_waiting")

        other = await take_down(engine, 1)
        assert not engine.is_ready
        waiting, call = (
            await add(engine, 0, rank=0),
            asyncio.create_task(engine.reset_prefix_cache(True)),
        )
        await bring_back(engine, 1, other)
        assert (await read(waiting), await call) == (all_well(1)[0], True)
        await bring_back(engine, 0, held)

    run(main())
    assert by_rank(engine, "engine_core_restarts", cause="killed") == [1, 1]
    assert sum(by_rank(engine, "generation_tokens")) == 5 * LENGTH


def test_request_that_crashes_cores_never_reaches_a_second_replica(start_rigged):
    engine = start_rigged(data_parallel_size=2)

    results = run(generate(engine, [None, "raise@9", None], rank=1))

    assert [reason for _, reason in results] == ["length", "error", "length"]
    assert results[::2] == all_well(3)[::2]
    assert by_rank(engine, "engine_core_restarts") == [0, 2]


def test_suspects_move_if_their_replica_cannot_start_again(start_rigged, rigged_model):
    engine = start_rigged(data_parallel_size=2, max_core_restarts=1)
    (rigged_model / "broken").touch()

    assert run(generate(engine, [None, "raise@9 once"], rank=0)) == all_well(2)
    assert (replica(engine, 0).phase, engine.is_ready) == (CorePhase.DEAD, True)
    with pytest.raises(EngineDeadError, match="The weights are gone"):
        run(generate(engine, ["kill@3"]))


def test_without_restarts_a_crash_ends_only_its_own_replica(start_rigged):
    engine = start_rigged(data_parallel_size=2, max_core_restarts=0)

    assert [reason for _, reason in run(generate(engine, ["raise@9"], rank=0))] == ["error"]
    assert run(generate(engine, [None, None])) == all_well(2)


def test_replica_on_an_overwritten_checkpoint_serves_only_once_no_other_is_left(
    start_rigged, rigged_model, log
):
    engine = start_rigged(data_parallel_size=2)
    (rigged_model / "overwritten").touch()

    async def main():
        await engine.check_health()  # has this loop watch the cores
        await bring_back(engine, 0, await take_down(engine, 0))
        assert "Replica 0: It holds other weights" in log.text
        shown = (await engine.dashboard_snapshot())["replicas"]
        assert [each["state"] for each in shown] == ["on other weights", "serving"]
        assert await generate(engine, [None] * 2, rank=0) == all_well(2)
        assert by_rank(engine, "generation_tokens") == [0, 2 * LENGTH]

        begun = await add(engine, 0, "block@20 once")  # a stopped core may not have sent its tokens
        await until((rigged_model / "block@20 once").exists)
        await until(lambda: begun._state.choices[0].token_ids)
        waiting = await add(engine, 1)
        held = await take_down(engine, 1)
        assert (await read(begun))[1] == "error"
        assert await read(waiting) == all_well(2)[1]

        await bring_back(engine, 1, held)
        before = by_rank(engine, "generation_tokens")
        for rank in (0, 1):
            await generate(engine, [None], rank=rank)
        assert by_rank(engine, "generation_tokens") == [count + LENGTH for count in before]

    run(main())


def test_suspects_are_not_tried_on_an_overwritten_checkpoint(start_rigged, rigged_model):
    engine = start_rigged(data_parallel_size=2)
    (rigged_model / "overwritten").touch()

    assert run(generate(engine, ["raise@0 once"], rank=0)) == all_well(1)
    assert by_rank(engine, "generation_tokens") == [0, LENGTH]


def test_replica_that_cannot_start_is_named_and_nothing_is_left(start_rigged, rigged_model):
    (rigged_model / "broken").touch()
    before = psutil.Process().children()
    with pytest.raises(ConfigError, match=r"Replica \d: The weights are gone"):
        start_rigged(data_parallel_size=2)
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"data_parallel_size_local": 3},
            "has the ranks 0 to 1, and this machine would run rank 2",
        ),
        ({"data_parallel_start_rank": 1}, "is for --headless"),
        ({"data_parallel_size_local": 1}, "needs a shared secret"),
        ({"data_parallel_hybrid_lb": True}, "Leave --data-parallel-hybrid-lb out"),
        ({"data_parallel_backend": "ray"}, "Leave --data-parallel-backend out"),
        ({"data_parallel_join_timeout": 0}, "must be above 0"),
    ],
)
def test_refusals(start_rigged, monkeypatch, options, message):
    monkeypatch.delenv("MINIVLLM_CLUSTER_SECRET", raising=False)
    with pytest.raises(ConfigError, match=message):
        start_rigged(data_parallel_size=2, **options)


# With a model.


@pytest.fixture(scope="module")
def engine(old):
    options = {"skip_tokenizer_init": True, "device": "cpu", "num_threads": 1, "enable_lora": True}
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(old, data_parallel_size=2, **options))
    yield engine
    engine.shutdown()


async def ask(engine, rank, lora=None):
    """The answer, and the rank that gave it."""
    params, before = SamplingParams(seed=1, logprobs=0), by_rank(engine, "prompt_tokens")
    prompt = {"prompt_token_ids": [5, 6, 7]}
    stream = await engine.add_request("r", prompt, params, None, lora, data_parallel_rank=rank)
    answer = bits([output async for output in stream][-1])
    return answer, int(by_rank(engine, "prompt_tokens")[1] > before[1])


async def under_load(engine, options, disturb=None):
    """Each of the options runs on both replicas. Returns the answers, and what `disturb` does."""
    streams = []
    for number, (rank, fields) in enumerate(itertools.product((0, 1), options)):
        plain = {"seed": number, "max_tokens": 200, "logprobs": 1, "ignore_eos": True}
        prompt, params = {"prompt_token_ids": [5, 6, 7 + number]}, SamplingParams(**plain | fields)
        streams.append(await engine.add_request("r", prompt, params, data_parallel_rank=rank))
    await until(lambda: streams[len(options)]._state.choices[0].token_ids)
    outcome = disturb and await disturb()
    answers = []
    for stream in streams:
        answers.append(bits([output async for output in stream][-1]))
    return answers, outcome


LOAD = [{}, {"n": 3, "top_p": 0.9}, {"frequency_penalty": 0.4, "prompt_logprobs": 1}]


@pytest.mark.slow
def test_streams_move_unchanged_and_the_replica_comes_back_to_what_changed_meanwhile(
    engine, old, new, tmp_path, log
):
    log.set_level("INFO", "minivllm")
    lora = save_adapter(str(old), tmp_path / "adapter")

    async def main():
        before, _ = await ask(engine, 0)
        answers, _ = await under_load(engine, LOAD)
        moved, held = await under_load(engine, LOAD, lambda: take_down(engine, 1))
        assert moved == answers
        assert "Replica 1: Moving" in log.text

        await engine.update_weights(new)
        await engine.add_lora(lora)
        (plain, _), (adapted, _) = await ask(engine, 0), await ask(engine, 0, lora)
        assert before != plain != adapted
        await engine.sleep(1)
        await bring_back(engine, 1, held)
        assert replica(engine, 1).state.asleep == engine._core.state.asleep != frozenset()
        await engine.wake_up()
        assert (await ask(engine, 1), await ask(engine, 1, lora)) == ((plain, 1), (adapted, 1))
        assert await engine.collective_rpc("reload_weights", args=[str(old)]) == [None, None]
        assert (await ask(engine, 0), await ask(engine, 1)) == ((before, 0), (before, 1))

    run(main())


@pytest.mark.slow
def test_reload_brings_back_a_replica_on_an_overwritten_checkpoint(engine, old, new, tmp_path):
    async def main():
        await engine.update_weights(folder := shutil.copytree(old, tmp_path / "model"))
        before, _ = await ask(engine, 0)
        shutil.copy(new / "model.safetensors", folder)
        await bring_back(engine, 0, await take_down(engine, 0))
        assert await ask(engine, 0) == (before, 1)

        await engine.update_weights(folder)
        after, rank = await ask(engine, 0)
        assert (after != before, rank, await ask(engine, 1)) == (True, 0, (after, 1))

    run(main())


@pytest.mark.full
def test_replica_that_lost_sent_tensors_gets_no_request_until_they_are_sent_again(engine, new):
    async def main():
        await engine.update_weights(tensors_of(new))
        answer, _ = await ask(engine, 1)
        await bring_back(engine, 0, await take_down(engine, 0))
        assert engine.is_ready
        assert await ask(engine, 0) == (answer, 1)
        await engine.finish_weight_update("v2")
        assert await engine.get_weight_version() == "v2"
        await engine.update_weights(tensors_of(new))
        assert await ask(engine, 0) == (answer, 0)

        # When the last replica that has them dies, a stream fails, and does not wait for them.
        await bring_back(engine, 0, await take_down(engine, 0))
        await engine.pause_generation(mode="keep")
        stream = await add(engine, 5)
        held = await take_down(engine, 1)
        assert await read(stream) == ([], "error")
        await bring_back(engine, 1, held)
        await engine.resume_generation()
        assert not engine.is_ready
        await engine.update_weights(tensors_of(new))
        assert await ask(engine, 1) == (answer, 1)

    run(main())


@pytest.mark.full
def test_replicas_of_two_ranks_outlive_a_worker(tiny_llama, log):
    log.set_level("INFO", "minivllm")
    sizes = {"data_parallel_size": 2, "tensor_parallel_size": 2, "device": "cpu"}
    load = [*LOAD, {"structured_outputs": StructuredOutputsParams(regex="[a-z ]+")}]
    load += [{"use_beam_search": True, "n": 2, "max_tokens": 20, "logprobs": None}]
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(tiny_llama, max_model_len=256, **sizes))
    workers = [workers_below(replica(engine, rank).client.pid) for rank in (0, 1)]

    async def kill():
        workers[1][1].kill()

    async def main():
        answers, _ = await under_load(engine, load)
        assert await under_load(engine, load, kill) == (answers, None)
        await until(lambda: replica(engine, 1).phase is CorePhase.SERVING)
        assert await under_load(engine, load) == (answers, None)
        assert await engine.collective_rpc("reload_weights") == [None] * 4

    try:
        run(main())
    finally:
        engine.shutdown()
    assert re.search(r"Replica 1: EngineCore failed\. Worker \d was killed", log.text)
    assert "Replica 1: Moving" in log.text
    assert by_rank(engine, "engine_core_restarts", cause="killed") == [0, 1]
    wait_for(lambda: all(map(is_gone, workers[0] + workers[1])))


# Through the front door.

RIGGED = {"PYTHONPATH": os.pathsep.join(RIGGED_PATH)}


def test_header_chooses_the_replica(rigged_model):
    with serve(rigged_model, "-dp", 2, "--skip-tokenizer-init", env=RIGGED) as server:
        for rank, status in (("1", 200), ("2", 400), ("x", 400)):
            headers, body = {"X-data-parallel-rank": rank}, {"prompt": [5], "max_tokens": 3}
            reply = server.post("/v1/completions", body, headers=headers)
            assert reply.status_code == status, reply.text
        assert by_engine(server, "generation_tokens_total") == [0, 3]
    assert server.processes() == []


@pytest.mark.slow
def test_grpc_chooses_the_replica_and_reads_the_load_of_each(rigged_model):
    flags = ("-dp", 2, "--skip-tokenizer-init", "--grpc")
    with serve(rigged_model, *flags, env=RIGGED, wait=False) as server:
        server.wait_until_ready(GRPC_READY)
        options = [("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(f"127.0.0.1:{server.port}", options) as channel:
            stub, prompt = VllmEngineStub(channel), {"input_ids": list(range(40))}

            def cached_tokens(rank):
                fields = {"sampling_params": {"max_tokens": 1}, "data_parallel_rank": rank}
                (reply,) = stub.Generate(pb.GenerateRequest(tokenized=prompt, **fields))
                return reply.complete.cached_tokens

            assert [cached_tokens(rank) > 0 for rank in (1, None, 0)] == [False, True, False]
            for asked, ranks in ((None, [0, 1]), (0, [0]), (1, [1])):
                loads = stub.GetLoads(pb.GetLoadsRequest(dp_rank=asked)).loads
                assert [load.dp_rank for load in loads] == ranks


def by_engine(server, name):
    lines = server.get("/metrics").text.splitlines()
    mine = [line for line in lines if line.startswith(f"vllm:{name}{{")]
    return [sum(float(x.split()[-1]) for x in mine if f'engine="{r}"' in x) for r in (0, 1)]


async def run_streams(server, max_tokens, disturb=lambda: None):
    streams = [Stream(number, max_tokens) for number in range(NUM_STREAMS)]

    async def strike():
        await until(lambda: all(stream.num_tokens for stream in streams))
        assert not any(stream.is_done for stream in streams)
        disturb()

    timeout = aiohttp.ClientTimeout(total=200)
    async with aiohttp.ClientSession(server.url, timeout=timeout, read_bufsize=2**22) as session:
        *told, _ = await asyncio.gather(*(stream.read(session) for stream in streams), strike())
    return told


@pytest.mark.full
def test_killing_a_replica_of_a_real_model_under_load_changes_no_bit(smollm):
    """With no restart, only the other replica can finish the streams."""
    flags = ("-dp", 2, "--num-threads", 1, "--max-model-len", 1024, "--max-core-restarts", 0)
    with serve(smollm, *flags) as server:
        undisturbed = asyncio.run(run_streams(server, 64))
        assert min(by_engine(server, "request_success_total")) >= NUM_CHOICES // 4

        victim = psutil.Process(server.process.pid).children()[0]
        disturbed = asyncio.run(run_streams(server, 64, victim.kill))

        assert disturbed == undisturbed
        assert "Moving" in server.log
        assert server.metric("generation_tokens_total") == 2 * NUM_CHOICES * 64
        assert [server.get(path).status_code for path in ("/health", "/health/ready")] == [200, 200]
    assert server.processes() == []
