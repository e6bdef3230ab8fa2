"""Replicas that are added and removed while serving: around the fake worker, then over HTTP."""

import asyncio
import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.servers import serve, wait_for
from minivllm import AsyncEngineArgs, ConfigError, EngineDeadError, RequestError
from minivllm.engine.supervision.scaling import Scaler
from minivllm.engine.supervision.supervisor import CorePhase
from minivllm.protocol.errors import EngineNotReadyError
from minivllm.worker import host
from tests.engine.conftest import rigged_model, start_rigged  # noqa: F401
from tests.engine.supervision.test_recovery import all_well, read, run, until
from tests.engine.supervision.test_replicas import (
    add,
    ask,
    bring_back,
    by_rank,
    generate,
    replica,
    take_down,
)
from tests.lora.adapters import save_adapter
from tests.worker.weights.conftest import new, old, tensors_of  # noqa: F401

# ruff: noqa: F811

DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1"}
REAL_CORES = host.usable_cores()


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 4)


def cores_running():
    children = psutil.Process().children()
    return {
        c.pid for c in children if c.status() != "zombie" and "core_process" in str(c.cmdline())
    }


def test_streams_go_on_while_replicas_come_and_go(start_rigged):
    others, engine = cores_running(), start_rigged()

    async def main():
        # The first replica's open requests are taken along into the set of replicas.
        await engine.pause_generation(mode="keep")
        streams = [await add(engine, first) for first in range(2)]
        assert await engine.scale_elastic_ep(3) == 3
        assert all(replica(engine, rank).state.is_paused for rank in range(3))
        streams += [await add(engine, 2, "block@20 once", 1)]
        streams += [await add(engine, 3, "block@10 once", 2)]
        await engine.resume_generation()
        await until(lambda: by_rank(engine, "generation_tokens") == [80, 20, 10])

        await engine.scale_elastic_ep(1)
        assert [await read(stream) for stream in streams] == all_well(4)
        assert len(cores_running() - others) == 1
        assert engine.metrics.totals()["generation_tokens"] == 160
        assert engine.metrics.totals()["num_requests_running"] == 0
        assert not any(any(each.restarts.values()) for each in engine.metrics.replicas)
        assert len((await engine.dashboard_snapshot())["replicas"]) == 1
        with pytest.raises(RequestError, match="from 0 to 0"):
            await add(engine, 0, rank=1)

        # A rank can come back, and a crash is handled as on any replica.
        await engine.scale_elastic_ep(2)
        assert await generate(engine, ["kill@5 once", None], rank=1) == all_well(2)
        assert engine.vllm_config.parallel_config.data_parallel_size == 2

    run(main())


@pytest.mark.slow
def test_a_bad_change_is_refused_and_the_engine_serves_on(start_rigged, rigged_model):
    others, engine = cores_running(), start_rigged()

    async def refused(error, message, *args):
        with pytest.raises(error, match=message):
            await engine.scale_elastic_ep(*args)
        assert not await engine.is_scaling_elastic_ep()
        assert len(cores_running() - others) == len(engine.infos) == 1
        assert await generate(engine, [None] * 2) == all_well(2)

    async def main():
        for size in 0, -1, 1.5, True, "2":
            await refused(RequestError, "an integer of 1 or more", size)
        await refused(RequestError, "drain_timeout must be above 0", 2, 0)
        await refused(RequestError, r"this machine has 4\. .* at most 4", 5)
        (rigged_model / "broken").touch()
        await refused(ConfigError, "Replica 1 failed to start.*The weights are gone", 3)
        (rigged_model / "broken").rename(rigged_model / "overwritten")
        await refused(RuntimeError, "files have changed", 3)
        (rigged_model / "overwritten").unlink()

        # The last of two new replicas is killed while it loads.
        change = asyncio.ensure_future(refused(RuntimeError, "Replica 2 failed.*signal 9", 3))
        await until(lambda: len(engine._scaler._loading) == 2)
        with pytest.raises(EngineNotReadyError, match="under way"):
            await engine.scale_elastic_ep(2)
        engine._scaler._loading[1].process.send_signal(signal.SIGKILL)
        await change

    run(main())


@pytest.mark.parametrize(
    "options", [{"distributed_executor_backend": "ray"}, {"data_parallel_size_local": 1}]
)
@pytest.mark.parametrize("size", [1, 3])
def test_replicas_on_ray_or_on_other_machines_do_not_scale(tiny_llama, options, size):
    config = AsyncEngineArgs(tiny_llama, data_parallel_size=2, **options).create_engine_config()
    scaler = Scaler(config, [SimpleNamespace(max_model_len=64)] * 2, None, None)
    with pytest.raises(RequestError, match="all run on this machine, without Ray"):
        run(scaler.scale(None, size, 1))
    assert not scaler.is_scaling


@pytest.mark.slow
def test_no_replica_leaves_unless_one_that_stays_serves(start_rigged):
    engine = start_rigged(data_parallel_size=3)

    async def main():
        await engine.check_health()
        held = await take_down(engine, 0)
        with pytest.raises(TimeoutError, match="nothing has changed"):
            await engine.scale_elastic_ep(1, 0.1)
        assert await generate(engine, [None]) == all_well(1)
        await bring_back(engine, 0, held)

        await take_down(engine, 2)  # a replica that is restarting can leave too
        call = asyncio.ensure_future(engine.reset_prefix_cache())
        await engine.scale_elastic_ep(1)
        assert await call
        assert await generate(engine, ["kill@5 once", None]) == all_well(2)

    run(main())


@pytest.mark.slow
def test_a_change_outlives_its_caller_but_not_the_engine(start_rigged):
    others, engine = cores_running(), start_rigged()

    async def main():
        caller = asyncio.ensure_future(engine.scale_elastic_ep(2))
        await until(lambda: engine._scaler._loading)
        caller.cancel()
        await until(lambda: not engine._scaler.is_scaling)
        assert replica(engine, 1).phase is CorePhase.SERVING

        caller = asyncio.ensure_future(engine.scale_elastic_ep(3))
        await until(lambda: engine._scaler._loading)
        engine.shutdown()
        assert cores_running() == others
        with pytest.raises(EngineDeadError, match="shut down"):
            await caller

    run(main())


@pytest.mark.slow
def test_a_new_replica_gets_the_adapters_and_the_updated_weights(old, new, tmp_path):
    import transformers

    from minivllm import AsyncEngineArgs, AsyncLLM

    model = transformers.AutoModelForCausalLM.from_pretrained(new)
    adapter = save_adapter(model, str(tmp_path / "lora"), r=4, target_modules=["q_proj", "v_proj"])
    args = AsyncEngineArgs(old, skip_tokenizer_init=True, enable_lora=True, device="cpu")
    engine = AsyncLLM.from_engine_args(args)

    async def main():
        await engine.update_weights(tensors_of(new))
        with pytest.raises(RequestError, match="sent as tensors"):
            await engine.scale_elastic_ep(2)
        await engine.update_weights(str(new))
        await engine.add_lora(adapter)
        await engine.scale_elastic_ep(2)
        plain, adapted = [(await ask(engine, 0, lora))[0] for lora in (None, adapter)]
        assert plain != adapted
        assert [await ask(engine, 1, lora) for lora in (None, adapter)] == [
            (plain, 1),
            (adapted, 1),
        ]

    try:
        run(main())
    finally:
        engine.shutdown()


def scale(server, size, **fields):
    return server.post("/scale_elastic_ep", {"new_data_parallel_size": size} | fields)


def stream_of(server, seed, rank=None, has_begun=None, length=100):
    """The token ids and logprobs of a seeded stream."""
    body = {"prompt": [5, 6, 7, seed], "seed": seed, "max_tokens": length, "ignore_eos": True}
    body |= {"logprobs": 2, "presence_penalty": 0.5, "return_token_ids": True, "model": "m"}
    headers, tokens = {} if rank is None else {"X-data-parallel-rank": str(rank)}, []
    with server.client() as client:
        known = {name: body.pop(name) for name in ("model", "prompt", "logprobs")}
        for chunk in client.completions.create(
            **known, stream=True, extra_body=body, extra_headers=headers
        ):
            (choice,) = chunk.choices
            tokens += zip(choice.token_ids, choice.logprobs.token_logprobs, strict=True)
            if has_begun:
                has_begun.set()
    return tokens


@pytest.mark.slow
@pytest.mark.skipif(REAL_CORES < 2, reason="two replicas need two cores")
@pytest.mark.parametrize("servers", [1, pytest.param(2, marks=pytest.mark.full)])
def test_seeded_streams_keep_their_bits_from_one_replica_to_two_and_back(tiny_llama, servers):
    flags = "--served-model-name", "m", "--api-server-count", servers, "--device", "cpu"
    flags += (
        "--max-model-len",
        2048,
        "--hf-overrides",
        json.dumps({"max_position_embeddings": 2048}),
    )
    with serve(tiny_llama, *flags, env=DEV_MODE) as server, ThreadPoolExecutor(4) as threads:
        wanted = [stream_of(server, seed) for seed in range(4)]
        wanted_long = [stream_of(server, seed, length=2000) for seed in range(2)]
        (first,) = cores_of(server)
        mask = first.cpu_affinity()

        growing, served = threads.submit(scale, server, 2), 0
        wait_for(lambda: server.post("/is_scaling_elastic_ep", {}).json()["is_scaling_elastic_ep"])
        assert scale(server, 1).status_code == 503
        while not growing.done():
            assert stream_of(server, served % 4) == wanted[served % 4]
            served += 1
        assert served
        assert growing.result().json() == {"message": "Scaled to 2 data parallel engines"}
        assert [stream_of(server, seed, seed % 2) for seed in range(4)] == wanted
        (second,) = set(cores_of(server)) - {first}
        if len(host.cores()) == REAL_CORES and not os.environ.get("OMP_NUM_THREADS"):
            assert not set(first.cpu_affinity()) & set(second.cpu_affinity())

        # The second replica is stopped in mid-stream, so that its streams cannot end on it.
        begun = [threading.Event() for _ in range(2)]
        streams = [threads.submit(stream_of, server, i, 1, begun[i], 2000) for i in range(2)]
        assert all(each.wait(60) for each in begun)
        second.suspend()
        assert scale(server, 1).status_code == 200
        assert [each.result() for each in streams] == wanted_long
        assert "Moving 2 requests" in server.log
        assert (cores_of(server), first.cpu_affinity()) == ([first], mask)

        for size, message in (0, "1 or more"), (10**6, "at most"), ("2", "integer"):
            reply = scale(server, size)
            assert (reply.status_code, message in reply.text) == (400, True)
        assert server.get("/is_scaling_elastic_ep").json() == {"is_scaling_elastic_ep": False}
        assert "Traceback" not in server.log


def cores_of(server):
    return [each for each in server.processes() if "core_process" in str(each.cmdline())]


@pytest.mark.slow
def test_scaling_needs_dev_mode_and_one_model(tiny_llama, tmp_path):
    with serve(tiny_llama, env={"VLLM_SERVER_DEV_MODE": "0"}) as server:
        assert scale(server, 2).status_code == 404
    with serve(tiny_llama, shutil.copytree(tiny_llama, tmp_path / "other"), env=DEV_MODE) as server:
        reply = scale(server, 2)
        assert (reply.status_code, "several models" in reply.text) == (400, True)
