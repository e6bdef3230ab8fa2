import asyncio
import contextlib
import threading

import psutil
import pytest
import uvloop
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from minivllm import AsyncEngineArgs, AsyncLLM, RequestError, SamplingParams
from minivllm.sampling_params import RequestOutputKind

DELTA = RequestOutputKind.DELTA
ENDLESS = {"max_tokens": None, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(tiny_llama):
    args = AsyncEngineArgs(
        tiny_llama,
        served_model_name="tiny",
        max_num_seqs=4,
        max_num_batched_tokens=64,
        num_gpu_blocks_override=512,
        enable_log_requests=True,
    )
    engine = AsyncLLM.from_engine_args(args)
    yield engine
    engine.shutdown()


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 120))


def metric(engine, name, **labels):
    labels |= {"model_name": "tiny", "engine": "0"}
    return engine.metrics.registry.get_sample_value(f"vllm:{name}", labels)


async def collect(engine, prompt="Hello", request_id="id", **fields):
    return [o async for o in engine.generate(prompt, SamplingParams(**fields), request_id)]


async def until_idle(engine):
    """The core must say so unasked: nothing is sent to it here."""
    assert engine.num_unfinished_requests == 0
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    while any(metric(engine, name) for name in gauges):
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("run_loop", [asyncio.run, uvloop.run])
def test_streams_equal_the_offline_answer_and_ids_may_repeat(engine, llm, run_loop):
    fields = {"n": 2, "seed": 3, "max_tokens": 8, "logprobs": 1, "prompt_logprobs": 1}
    [offline] = llm.generate("One two three", SamplingParams(**fields))

    async def main():
        kinds = list(RequestOutputKind)
        streams = (collect(engine, "One two three", output_kind=k, **fields) for k in kinds)
        return await asyncio.wait_for(asyncio.gather(*streams), 120)

    cumulative, deltas, [final] = run_loop(main())

    assert cumulative[-1].outputs == final.outputs
    assert deltas[0].prompt_logprobs == final.prompt_logprobs
    assert [o.finished for o in deltas] == [False] * (len(deltas) - 1) + [True]
    for choice, expected in zip(final.outputs, offline.outputs, strict=True):
        parts = [c for o in deltas for c in o.outputs if c.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text == expected.text
        assert [p for part in parts for p in part.logprobs] == choice.logprobs


def test_outputs_that_pile_up_come_as_one(engine, force):
    async def main():
        params = SamplingParams(max_tokens=5, output_kind=DELTA, **force("a"))
        stream = await engine.add_request("id", "Hi", params)
        while engine.num_unfinished_requests:
            await asyncio.sleep(0.01)
        stream.abort()  # too late to change anything
        return [(o.outputs[0].text, o.outputs[0].finish_reason) async for o in stream]

    assert run(main()) == [("aaaaa", "length")]


def test_stop_string_ends_the_work_in_the_core(engine, force, monkeypatch):
    sent, send = [], engine._core.client.send
    monkeypatch.setattr(engine._core.client, "send", lambda m: sent.append(m) or send(m))

    async def main():
        outputs = await collect(engine, stop="he", **ENDLESS, **force(" the"))
        await until_idle(engine)
        add, abort = sent
        assert abort.request_ids == [add.request.request_id]
        return outputs[-1].outputs[0]

    choice = run(main())

    assert (choice.text, len(choice.token_ids), choice.finish_reason) == (" t", 1, "stop")


def test_bad_request_does_not_disturb_an_open_stream(engine):
    async def main():
        alone = await collect(engine, seed=1, max_tokens=40)
        task = asyncio.create_task(collect(engine, seed=1, max_tokens=40))
        await asyncio.sleep(0)
        for prompt in ([-1], [49152], "\ud800", "", "word " * 5000):
            with pytest.raises(RequestError):
                await engine.add_request("bad", prompt, SamplingParams())
        assert (await task)[-1].outputs == alone[-1].outputs

    run(main())


def test_cancelling_frees_requests_that_wait_prefill_or_decode(engine):
    async def main():
        aborted = metric(engine, "request_success_total", finished_reason="abort")
        prompts = ["Hi", [7] * 900, [8] * 900]
        tasks = [asyncio.create_task(collect(engine, p, n=3, **ENDLESS)) for p in prompts]
        while not (
            metric(engine, "num_requests_waiting") and metric(engine, "kv_cache_usage_perc")
        ):
            await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await until_idle(engine)
        assert metric(engine, "request_success_total", finished_reason="abort") == aborted + 9

    run(main())


def test_abort_by_id_ends_the_stream_with_what_it_has(engine):
    async def main():
        stream = await engine.add_request("mine", "Hi", SamplingParams(n=2, **ENDLESS))
        await anext(stream)
        await engine.abort(["mine", "unknown"])
        stream.abort()
        [last] = [output async for output in stream]
        assert last.finished
        assert [choice.finish_reason for choice in last.outputs] == ["abort"] * 2
        await until_idle(engine)

    run(main())


def test_abort_that_races_with_the_end_is_harmless(engine):
    async def main():
        for _ in range(30):
            params = SamplingParams(max_tokens=2, ignore_eos=True)
            async with contextlib.aclosing(engine.generate("Hi", params, "id")) as outputs:
                await anext(outputs)
        await until_idle(engine)
        await engine.check_health()

    run(main())


def test_long_prompt_is_tokenized_off_the_event_loop(engine, monkeypatch):
    threads, encode = [], engine.renderer.encode
    monkeypatch.setattr(
        engine.renderer,
        "encode",
        lambda text: threads.append(threading.current_thread()) or encode(text),
    )

    run(collect(engine, "Hi", max_tokens=1))
    run(collect(engine, "word " * 600, max_tokens=1))

    assert [thread is threading.main_thread() for thread in threads] == [True, False]


def test_counters_agree_with_the_outputs_under_old_and_new_names(engine):
    expected = {
        "prompt_tokens_total": 80,
        "prompt_tokens_cached_total": 32,
        "generation_tokens_total": 16,
        "time_to_first_token_seconds_count": 4,
        "inter_token_latency_seconds_count": 12,
        "time_per_output_token_seconds_count": 12,
        "e2e_request_latency_seconds_count": 4,
        "request_queue_time_seconds_count": 4,
        "request_prompt_tokens_sum": 80,
        "request_generation_tokens_sum": 16,
        "request_params_n_sum": 4,
        "request_params_max_tokens_sum": 8,
    }

    async def main():
        assert await engine.reset_prefix_cache()
        before = {name: metric(engine, name) for name in expected}
        for _ in range(2):
            await collect(engine, [6] * 40, n=2, max_tokens=4, ignore_eos=True)
        return {name: metric(engine, name) - before[name] for name in expected}

    assert run(main()) == expected
    assert metric(engine, "gpu_prefix_cache_hits_total") == metric(
        engine, "prefix_cache_hits_total"
    )
    text = generate_latest(engine.metrics.registry).decode()
    families = {family.name: family for family in text_string_to_metric_families(text)}
    assert families["vllm:cache_config_info"].samples[0].labels["num_gpu_blocks"] == "512"
    assert families["vllm:gpu_cache_usage_perc"].type == "gauge"


def test_log_has_requests_and_a_status_line_but_no_prompt(engine, monkeypatch):
    lines = []
    for module in ("observability.status_line", "async_llm"):
        target = f"minivllm.engine.{module}.logger.info"
        monkeypatch.setattr(target, lambda text, *args: lines.append(text % args))
    monkeypatch.setattr("minivllm.engine.observability.status_line.STATUS_INTERVAL", 0.01)

    async def main():
        await collect(engine, "A secret", "two\nlines", temperature=0.5)
        while not any("generation:" in line for line in lines):
            await asyncio.sleep(0.01)

    run(main())

    assert lines[0].startswith(r"Received request 'two\nlines'")
    assert "temperature=0.5" in lines[0]
    assert not any("secret" in line for line in lines)


def test_only_listed_methods_of_the_core_can_be_called(engine):
    with pytest.raises(ValueError, match="'shutdown' is not a utility method"):
        run(engine._call("shutdown"))

    assert run(collect(engine, max_tokens=1))[-1].finished


@pytest.mark.slow
def test_idle_core_sleeps_and_has_not_loaded_the_tokenizer(engine):
    core = psutil.Process(engine._core.client.process.pid)

    async def main():
        await collect(engine, max_tokens=1)
        await until_idle(engine)
        await asyncio.sleep(0.3)  # the kernels' threads spin for a moment
        before = sum(core.cpu_times()[:2])
        await asyncio.sleep(2)
        return sum(core.cpu_times()[:2]) - before

    assert run(main()) < 0.015  # at most one tick of the system's accounting
    assert engine._core._timer is None
    assert not any("/tokenizers/" in region.path for region in core.memory_maps())
