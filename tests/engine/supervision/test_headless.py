"""Engines that join over the network: around the fake worker on loopback, then between hosts."""

import asyncio
import contextlib
import os
import shutil
import signal

import psutil
import pytest
import zmq
from huggingface_hub import snapshot_download

from benchmarks.servers import SERVE, free_port, launch, wait_for
from minivllm import AsyncEngineArgs, ConfigError, EngineDeadError
from minivllm.config.async_engine_args import shared_settings
from minivllm.engine.supervision import remote_cores
from minivllm.engine.supervision.launch import start_cores
from minivllm.engine.supervision.supervisor import CorePhase
from tests.engine.conftest import RIGGED_PATH, rigged_model, start_rigged  # noqa: F401
from tests.engine.supervision.test_recovery import LENGTH, all_well, read, run, until
from tests.engine.supervision.test_replicas import (
    add,
    by_engine,
    by_rank,
    generate,
    replica,
    run_streams,
)
from tests.executor.hosts import make_hosts

# ruff: noqa: F811

VARIABLE, SECRET = "MINIVLLM_CLUSTER_SECRET", "known to both, and long"


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv(VARIABLE, SECRET)


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def headless(rigged_model, port):
    with contextlib.ExitStack() as cleanup:

        def start(*flags, size=2, **env):
            place = ("--headless", "-dp", size, "-dpr", size - 1, "-dpp", port)
            env |= {"PYTHONPATH": os.pathsep.join(RIGGED_PATH)}
            return cleanup.enter_context(launch([*SERVE, rigged_model, *place, *flags], env=env))

        yield start


@pytest.fixture
def front(start_rigged, port):
    def start(size=2, **options):
        place = {"data_parallel_size_local": size - 1, "data_parallel_rpc_port": port}
        return start_rigged(data_parallel_size=size, **place, **options)

    return start


def test_remote_core_its_process_and_the_front_end_may_each_die(headless, front):
    remote = headless()
    wait_for(lambda: "Waiting for the front end" in remote.log)
    engine = front()

    async def is_back():
        await until(lambda: replica(engine, 1).phase is CorePhase.SERVING)
        before = by_rank(engine, "generation_tokens")[1]
        assert await generate(engine, [None], rank=1) == all_well(1)
        assert by_rank(engine, "generation_tokens")[1] == before + LENGTH

    async def main():
        assert await generate(engine, [None, "kill@9 once"], rank=1) == all_well(2)
        await is_back()
        results = await generate(engine, [None, "segfault@9"], rank=1)
        assert (results[0], results[1][1]) == (all_well(1)[0], "error")
        await is_back()

        stream = await add(engine, 0, "block@9 once", rank=1)
        await until(lambda: stream._state.choices[0].token_ids)
        remote.process.kill()
        assert await read(stream) == all_well(1)[0]
        await until(lambda: not remote.processes())
        again = headless()
        await is_back()
        return again

    remote = run(main())
    causes = ("killed", "crashed", "lost")
    counts = [by_rank(engine, "engine_core_restarts", cause=cause) for cause in causes]
    assert counts == [[0, 1], [0, 2], [0, 1]]

    engine.shutdown()
    engine = front()
    run(is_back())
    remote.process.send_signal(signal.SIGINT)
    assert (remote.process.wait(60), remote.processes()) == (0, [])
    assert "Traceback" not in remote.log


@pytest.mark.slow
def test_frozen_remote_core_is_replaced_and_a_front_end_left_alone_ends(headless, front):
    remote = headless("--core-freeze-timeout", 0.4, size=1)
    wait_for(lambda: "Waiting for the front end" in remote.log)
    engine = front(size=1)
    assert run(generate(engine, ["stop@9 once"])) == all_well(1)
    assert by_rank(engine, "engine_core_restarts", cause="frozen") == [1]

    async def main():
        stream = await add(engine, 0, "block@9")
        before = replica(engine, 0).client
        remote.process.kill()
        await until(lambda: replica(engine, 0).client is not before)
        replica(engine, 0).client.deadline = 0
        await read(stream)

    with pytest.raises(
        EngineDeadError, match=r"No replica is left\. Replica 0: No engine has joined"
    ):
        run(main())


def test_remote_core_on_an_overwritten_checkpoint_gets_no_request(headless, front, rigged_model):
    headless()
    engine = front()
    (rigged_model / "overwritten").touch()

    async def main():
        assert await generate(engine, ["kill@9 once"], rank=1) == all_well(1)
        await until(lambda: replica(engine, 1).phase is CorePhase.SERVING)
        before = by_rank(engine, "generation_tokens")
        assert await generate(engine, [None], rank=1) == all_well(1)
        assert by_rank(engine, "generation_tokens") == [before[0] + LENGTH, before[1]]

    run(main())


def test_engines_that_do_not_belong_are_refused_and_the_rank_is_reported(
    headless, rigged_model, port
):
    place = {"data_parallel_size": 1, "data_parallel_size_local": 0, "data_parallel_rpc_port": port}
    cores = start_cores(AsyncEngineArgs(rigged_model, **place).create_engine_config())
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(cores.shutdown)
        with pytest.raises(ConfigError, match=f"Cannot listen for engines on 127.0.0.1:{port}"):
            start_cores(cores.configs[0])
        plain = cleanup.enter_context(zmq.Context.instance().socket(zmq.DEALER))
        plain.linger = 0
        plain.connect(f"tcp://127.0.0.1:{port}")
        plain.send(
            remote_cores.encode(remote_cores.Hello(0, "h", "m", shared_settings(cores.configs[0])))
        )
        other = headless("--dtype", "bfloat16", size=1)
        stranger = headless("--data-parallel-join-timeout", 0.3, size=1, **{VARIABLE: SECRET + "!"})

        difference = "--dtype is bfloat16 on the engine, and float32 on the front end"
        for remote, cause in ((other, difference), (stranger, "Check that the secret is the same")):
            assert remote.process.wait(60) != 0
            assert cause in remote.log.splitlines()[-1]
            assert remote.processes() == []
        assert not cores.clients[0].has_joined
        cores.clients[0].deadline = 0
        with pytest.raises(EngineDeadError, match=f"Replica 0: No engine has joined.*{difference}"):
            cores.wait_until_ready(lambda: None)


def test_copy_of_a_checkpoint_is_the_same_model_and_other_weights_are_not(tiny_llama, tmp_path):
    def settings(folder):
        return shared_settings(AsyncEngineArgs(folder).create_engine_config())

    copy = shutil.copytree(tiny_llama, tmp_path / "copy")
    assert settings(copy) == settings(tiny_llama)
    data = (weights := copy / "model.safetensors").read_bytes()
    weights.write_bytes(data[: len(data) // 2] + data[len(data) // 2 :][::-1])
    assert dict(settings(copy).items() - settings(tiny_llama).items()).keys() == {"the checkpoint"}


@pytest.mark.full
@pytest.mark.timeout(600)
def test_real_model_on_two_hosts_outlives_the_remote_core_process_and_cable(smollm, port):
    snapshot_download(smollm, allow_patterns=["*.json", "*.safetensors"])  # the hosts are offline
    http = free_port()
    with make_hosts(2) as (first, second), contextlib.ExitStack() as cleanup:
        command = [*SERVE, smollm, "-dp", 2, "-dpl", 1, "-dpa", first.address, "-dpp", port]
        command += ["--num-threads", 1, "--max-model-len", 1024]
        server = cleanup.enter_context(first.launch([*command, "--port", http], http))
        remote = cleanup.enter_context(second.launch([*command, "--headless", "-dpr", 1]))
        with first.entered():
            server.wait_until_ready()
            undisturbed = asyncio.run(run_streams(server, 48))
            assert min(by_engine(server, "request_success_total")) > 0

        def survive(fault, count):
            with first.entered():
                assert asyncio.run(run_streams(server, 48, fault)) == undisturbed
                assert server.log.count("Replica 1: Moving") == count
                assert server.get("/health/ready").status_code == 200

        def wait_until_back(count):
            wait_for(lambda: server.log.count("Replica 1: EngineCore is back") == count, 200)

        survive(psutil.Process(remote.process.pid).children()[0].kill, 1)
        wait_until_back(1)
        survive(remote.process.kill, 2)
        wait_for(lambda: not remote.processes())
        cleanup.enter_context(second.launch([*command, "--headless", "-dpr", 1]))
        wait_until_back(2)
        if second.is_isolated:
            survive(lambda: second.ip("link set eth0 down"), 3)
            second.ip("link set eth0 up")
            wait_until_back(3)
