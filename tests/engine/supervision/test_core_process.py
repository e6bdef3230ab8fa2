"""The life and death of the core's process."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time

import msgspec
import psutil
import pytest

from minivllm import AsyncEngineArgs, AsyncLLM, ConfigError, EngineDeadError, SamplingParams
from minivllm.engine import async_llm
from minivllm.engine.supervision import wire
from minivllm.engine.supervision.core_client import CoreClient
from minivllm.engine.supervision.launch import start_cores
from tests.checkpoints import save_tiny

ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)
PARENT = """
import sys, time
from minivllm import EngineArgs
from minivllm.engine.supervision.launch import start_cores
cores = start_cores(EngineArgs(sys.argv[1], max_model_len=64).create_engine_config())
(client,) = cores.clients
if sys.argv[2] == "ready":
    cores.wait_until_ready(lambda: None)
if sys.argv[2] == "loading":
    import psutil
    while not any("libtorch" in m.path for m in psutil.Process(client.process.pid).memory_maps()):
        time.sleep(0.01)
print(client.process.pid, flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), max_position_embeddings=16384)


@pytest.fixture
def temp(monkeypatch):
    """An empty temporary folder, with a path that is short enough for sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield folder


def leftovers(temp):
    return [name for name in os.listdir(temp) if name.startswith("minivllm")]


def start(model, **options):
    return AsyncLLM.from_engine_args(AsyncEngineArgs(model, skip_tokenizer_init=True, **options))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("stage", "is_stopped"),
    [("spawned", False), ("spawned", True), ("loading", False), ("ready", True)],
)
def test_core_dies_with_a_killed_parent_and_leaves_no_file(model, temp, stage, is_stopped):
    command = [sys.executable, "-c", PARENT, model, stage]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        core_pid = int(parent.stdout.readline())
        if is_stopped:
            os.kill(core_pid, signal.SIGSTOP)
        parent.kill()

    deadline = time.monotonic() + 60
    while not is_gone(core_pid) and time.monotonic() < deadline:
        time.sleep(0.02)

    assert is_gone(core_pid)
    assert leftovers(temp) == []


def test_start_up_error_reaches_the_parent_without_a_traceback(tmp_path, temp, capfd):
    save_tiny(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    children = psutil.Process().children()

    with pytest.raises(ConfigError, match=r"model\.safetensors"):
        start(tmp_path)

    assert "Traceback" not in capfd.readouterr().err
    assert psutil.Process().children() == children
    assert leftovers(temp) == []


def test_start_up_error_does_not_wait_for_the_tokenizer(model, monkeypatch):
    reported = threading.Event()
    monkeypatch.setattr(async_llm, "Renderer", lambda config: reported.wait())
    config = AsyncEngineArgs(model).create_engine_config()
    (client,) = (cores := start_cores(config)).clients
    client.kill()
    try:
        with pytest.raises(EngineDeadError, match="killed by signal 9"):
            AsyncLLM(config, cores)
    finally:
        reported.set()


def test_tokenizer_error_does_not_wait_for_the_core(model):
    config = AsyncEngineArgs(model, tokenizer="./missing").create_engine_config()
    (client,) = (cores := start_cores(config)).clients
    client.process.send_signal(signal.SIGSTOP)

    with pytest.raises(ConfigError, match="missing"):
        AsyncLLM(config, cores)

    assert is_gone(client.process.pid)


def test_freeze_during_start_up_is_noticed(model):
    args = AsyncEngineArgs(model, skip_tokenizer_init=True, core_freeze_timeout=0.4)
    cores = start_cores(config := args.create_engine_config())
    (client,) = cores.clients
    client.process.send_signal(signal.SIGSTOP)

    with pytest.raises(EngineDeadError, match="was stopped"):
        AsyncLLM(config, cores)


def test_death_during_start_up_is_noticed(model, temp):
    config = AsyncEngineArgs(model, skip_tokenizer_init=True).create_engine_config()
    cores = start_cores(config)
    cores.clients[0].process.kill()

    with pytest.raises(EngineDeadError, match=r"^EngineCore was killed by signal 9"):
        AsyncLLM(config, cores)

    assert leftovers(temp) == []


def test_core_ignores_stop_signals_and_its_death_fails_everything_that_waits(model, temp):
    engine = start(model, max_core_restarts=0)
    core = engine._core.client.process

    async def main():
        core.send_signal(signal.SIGINT)
        core.send_signal(signal.SIGTERM)
        stream = await engine.add_request("id", [5], ENDLESS)
        await anext(stream)
        assert os.getpgid(core.pid) != os.getpgid(0)
        assert not engine.errored
        assert leftovers(temp) == []

        core.send_signal(signal.SIGSTOP)
        call = asyncio.create_task(engine.reset_prefix_cache())
        watcher = asyncio.create_task(engine.wait_until_dead())
        await asyncio.sleep(0)
        core.kill()

        await watcher
        assert engine.errored
        assert engine.num_unfinished_requests == 0
        new = engine.add_request("id", [5], ENDLESS)
        for waiting in (read_to_the_end(stream), call, new, engine.check_health()):
            with pytest.raises(EngineDeadError, match="killed by signal 9"):
                await waiting
        stream.abort()

    asyncio.run(asyncio.wait_for(main(), 120))
    engine.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("from_another_thread", [False, True])
def test_shutdown_ends_the_process_and_the_open_streams(model, from_another_thread):
    engine = start(model)

    async def main():
        stream = await engine.add_request("id", [5], ENDLESS)
        reader = asyncio.create_task(read_to_the_end(stream))
        await asyncio.sleep(0)
        if from_another_thread:
            await asyncio.to_thread(engine.shutdown)
        engine.shutdown()
        with pytest.raises(EngineDeadError, match="shut down"):
            await reader

    asyncio.run(asyncio.wait_for(main(), 120))

    assert is_gone(engine._core.client.process.pid)


def test_deleting_the_client_ends_the_process(model, temp):
    client = CoreClient(AsyncEngineArgs(model).create_engine_config())
    pid = client.process.pid

    del client

    assert is_gone(pid)
    assert leftovers(temp) == []


def test_pickled_bytes_are_not_a_message():
    with pytest.raises(msgspec.DecodeError):
        msgspec.msgpack.decode(pickle.dumps(wire.Abort(["0"])), type=wire.ToCore)


async def read_to_the_end(stream):
    return [output async for output in stream]
