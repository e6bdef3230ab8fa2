"""Pauses, sleep and weight updates across the socket, and what a restarted core keeps of them."""

import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks.servers import serve, wait_for
from minivllm import AsyncEngineArgs, AsyncLLM, EngineNotReadyError, RequestError, SamplingParams
from minivllm.engine import weight_update
from tests.engine.supervision.test_recovery import run, until
from tests.generation import bits, generate, load
from tests.worker.weights.conftest import PARAMS, PROMPTS, answers, tensors_of

EXTENSION = "tests.worker.weights.extension.Extension"
LONG = SamplingParams(seed=1, max_tokens=600, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def expected(old, new):
    long = bits(generate(load(old), PROMPTS[:1], LONG)[0])
    return {"old": answers(load(old)), "new": answers(load(new)), "long": long}


@pytest.fixture(scope="module")
def shared(old):
    options = {"skip_tokenizer_init": True, "device": "cpu", "async_scheduling": True}
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(old, **options))
    yield engine
    engine.shutdown()


@pytest.fixture
def engine(shared, old):
    run(shared.update_weights(old))
    return shared


async def add(engine, prompt=PROMPTS[0], params=LONG):
    return await engine.add_request("r", {"prompt_token_ids": prompt}, params)


async def last(stream):
    return [output async for output in stream][-1]


async def ask(engine):
    return [bits(await last(await add(engine, prompt, PARAMS))) for prompt in PROMPTS]


async def kill(engine):
    client = engine._core.client
    client.kill()
    await until(lambda: engine._core.client is not client)


@pytest.mark.parametrize("clear_cache", [True, False])
def test_pause_that_keeps_requests_changes_no_bit(engine, expected, clear_cache):
    async def main():
        stream = await add(engine)
        await anext(stream)
        await engine.pause_generation(mode="keep", clear_cache=clear_cache)
        late = asyncio.create_task(ask(engine))
        count = len(stream._state.choices[0].token_ids)
        await asyncio.sleep(0.1)
        assert await engine.is_paused()
        assert (len(stream._state.choices[0].token_ids), late.done()) == (count, False)
        await engine.resume_generation()
        assert (bits(await last(stream)), await late) == (expected["long"], expected["old"])

    run(main())


def test_pause_can_abort_or_wait_and_later_requests_get_the_new_weights(engine, expected, new):
    async def main():
        stream = await add(engine)
        await engine.pause_generation()
        assert (await last(stream)).outputs[0].finish_reason == "abort"
        await engine.resume_generation()

        stream = await add(engine)
        pause = asyncio.create_task(engine.pause_generation(mode="wait"))
        late = asyncio.create_task(ask(engine))
        await pause
        assert bits(await last(stream)) == expected["long"]
        await engine.update_weights(tensors_of(new))
        await engine.resume_generation()
        assert await late == expected["new"]

    run(main())


@pytest.mark.slow
def test_restarted_core_gets_the_folder_and_the_sleep_state(engine, expected, new):
    async def main():
        await engine.update_weights(new)
        await engine.finish_weight_update("v2")
        await engine.sleep(2)
        await engine.wake_up(["weights"])
        waiting = asyncio.create_task(ask(engine))
        await kill(engine)
        await engine.reset_prefix_cache()  # answered by the new core
        assert await engine.is_sleeping()
        assert not engine.is_ready
        assert not waiting.done()
        await engine.wake_up(["kv_cache"])
        assert (await waiting, await engine.get_weight_version()) == (expected["new"], "v2")

    run(main())


@pytest.mark.slow
def test_restart_after_tensors_fails_streams_until_they_come_again(
    engine, expected, new, monkeypatch
):
    monkeypatch.setattr(weight_update, "_MESSAGE_BYTES", 100_000)
    first, *rest = tensors_of(new).items()

    async def main():
        await engine.update_weights([first, *rest])
        stream = await add(engine)
        await kill(engine)
        choice = (await last(stream)).outputs[0]
        assert (choice.finish_reason, "sent as tensors" in choice.stop_reason) == ("error", True)
        await engine.update_weights(rest)
        assert not engine.is_ready
        with pytest.raises(EngineNotReadyError, match=f"lacks the weights {first[0]}:"):
            await ask(engine)
        await engine.update_weights([first])
        assert engine.is_ready
        assert await ask(engine) == expected["new"]

    run(main())


def test_no_stream_goes_on_with_a_checkpoint_that_was_overwritten(
    engine, expected, old, new, tmp_path
):
    async def main():
        await engine.update_weights(shutil.copytree(old, tmp_path / "model"))
        await anext(stream := await add(engine))
        await engine.pause_generation(mode="keep")
        waiting = await add(engine, params=PARAMS)
        shutil.copy(new / "model.safetensors", tmp_path / "model")
        await kill(engine)
        await engine.resume_generation()
        choice = (await last(stream)).outputs[0]
        assert (choice.finish_reason, "files had changed" in choice.stop_reason) == ("error", True)
        assert bits(await last(waiting)) == expected["new"][0]

    run(main())


def test_no_function_or_object_crosses_the_socket(engine):
    with pytest.raises(RequestError, match="pickled"):
        run(engine.collective_rpc(print))
    with pytest.raises(TypeError, match="unsupported"):
        run(engine.collective_rpc("reload_weights", args=[object()]))


@pytest.mark.slow
def test_routes_of_dev_mode(old, new, expected):
    flags = ("--skip-tokenizer-init", "--device", "cpu", "--worker-extension-cls", EXTENSION)
    flags += ("--max-num-queued-reqs", "1")
    with serve(old, *flags, env={"VLLM_SERVER_DEV_MODE": "1"}) as server:

        def post(path, body=None, status=200, **options):
            reply = server.post(path, body, **options)
            assert reply.status_code == status, reply.text
            return reply.json()

        def tokens():
            body = {"prompt": PROMPTS[0], "seed": 3, "max_tokens": 8, "ignore_eos": True}
            (choice,) = post("/v1/completions", body | {"return_token_ids": True})["choices"]
            assert choice["prompt_token_ids"] == PROMPTS[0]
            return choice["token_ids"]

        wanted = {name: expected[name][0][0][0][0] for name in ("old", "new")}
        file = {"content": (new / "model.safetensors").read_bytes()}
        file["headers"] = {"Content-Type": "application/octet-stream"}
        assert tokens() == wanted["old"]

        post("/sleep?level=2")
        assert server.get("/is_sleeping").json() == {"is_sleeping": True}
        assert [server.get(path).status_code for path in ("/health", "/health/ready")] == [200, 503]
        assert 'sleep_state="discard_all"} 1.0' in server.get("/metrics").text
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(tokens)  # and it fills the queue
            wait_for(lambda: server.metric("num_requests_waiting"))
            post("/wake_up?tags=weights")
            post("/start_weight_update")
            post("/update_weights", **file)
            post("/finish_weight_update", {"weight_version": "7"})
            post("/wake_up?tags=weights&tags=kv_cache")
            assert waiting.result() == wanted["new"]
        assert server.get("/weight_info").json() == {"weight_version": "7"}

        (core,) = psutil.Process(server.process.pid).children()
        core.kill()
        wait_for(lambda: server.metric("engine_core_restarts_total"))
        error = post("/v1/completions", {"prompt": [3]}, 503)["error"]
        assert "lacks the weights" in error["message"]
        post("/update_weights", {"update_info": {"weights_path": str(old)}})
        assert (server.get("/health/ready").status_code, tokens()) == (200, wanted["old"])

        assert post("/pause?mode=keep&clear_cache=false") == {"status": "paused"}
        assert server.get("/is_paused").json() == {"is_paused": True}
        post("/collective_rpc", {"method": "receive", "args": [f"{new}/model.safetensors"]})
        post("/resume")
        assert tokens() == wanted["new"]
        assert post("/reset_prefix_cache") == {"success": True}
        call = {"method": "describe", "kwargs": {"greeting": "hi"}}
        assert post("/collective_rpc", call) == {"results": ["hi from rank 0 on cpu"]}
        assert server.get("/server_info").json()["vllm_config"]["model_config"]["model"] == str(old)

        for path, body, status, cause in [
            ("/sleep?level=deep", None, 400, "level"),
            ("/sleep?levle=2", None, 400, "levle"),
            ("/pause?mode=later", None, 400, "abort, wait or keep"),
            ("/wake_up?tags=all", None, 400, "weights and kv_cache"),
            ("/collective_rpc", [], 400, "JSON object"),
            ("/collective_rpc", {"method": "shutdown"}, 400, "no method"),
            ("/collective_rpc", {"method": "describe", "args": [2**70]}, 400, "int"),
            ("/collective_rpc", {"method": "opaque"}, 400, "unsupported"),
            ("/collective_rpc", {"method": "fail"}, 500, "KeyError"),
            ("/init_weight_transfer_engine", {"init_info": {"world_size": 2}}, 400, "NCCL"),
            ("/update_weights", {"update_info": {"weights_path": "/nowhere"}}, 400, "no folder"),
        ]:
            assert cause in json.dumps(post(path, body, status))
        post("/sleep", status=403, headers={"Origin": "http://localhost:1"})
        assert (tokens(), server.metric("engine_core_restarts_total")) == (wanted["new"], 1)
