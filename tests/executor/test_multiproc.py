"""Workers in child processes give what one process gives, and leave nothing behind."""

import asyncio
import contextlib
import os
import random
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file

from benchmarks.servers import serve, wait_for
from minivllm import LLM, AsyncEngineArgs, AsyncLLM, SamplingParams
from minivllm.protocol.beam_search import BeamSearchParams
from minivllm.protocol.errors import ConfigError, RequestError, WorkerDiedError
from minivllm.worker import host
from tests.checkpoints import save_tiny
from tests.engine.media.images.models import QWEN_IMAGE, picture, save_qwen
from tests.engine.text.small_tokenizers import byte_level
from tests.executor import in_workers
from tests.generation import bits, generate, load, random_prompt
from tests.lora.adapters import KINDS, save_adapter
from tests.spec_decode import scripted
from tests.spec_decode.eagle3.heads import save_head
from tests.test_invariance import PLAIN, answer, requests_of, spy_on_preemption

SEEDED = SamplingParams(seed=3, max_tokens=12, ignore_eos=True, logprobs=2)
PROMPTS = [random_prompt(length, length) for length in (5, 70, 33, 18)]
EXTENSION = "tests.executor.in_workers.Extension"
SMALL = {"max_model_len": 128, "num_gpu_blocks_override": 64}


def outputs(llm, prompts=PROMPTS, params=SEEDED):
    return list(map(bits, generate(llm, prompts, params)))


def workers_below(pid=None):
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child] * ("minivllm.executor.worker_process" in child.cmdline())
    return found


def workers_of(llm):
    return [psutil.Process(each["pid"]) for each in llm.collective_rpc("describe")]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Four layers, of which the last two have a window."""
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("model")
    window = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 2}
    model = save_tiny(
        folder, "qwen3", vocab_size=384, num_hidden_layers=4, eos_token_id=1, **window
    )
    PreTrainedTokenizerFast(tokenizer_object=byte_level(), eos_token="</s>").save_pretrained(folder)
    lora = save_adapter(model, folder / "adapter", **KINDS["patterns"])
    plain = LLM(model, **PLAIN, max_num_seqs=1, num_gpu_blocks_override=99)
    return SimpleNamespace(model=model, lora=lora, plain=plain)


@pytest.fixture(scope="module")
def piped(world):
    options = PLAIN | {"enable_prefix_caching": True, "enforce_eager": False, "num_threads": None}
    options |= {"max_num_batched_tokens": 61, "async_scheduling": None, "kv_offloading_size": 0.01}
    llm = LLM(
        world.model,
        pipeline_parallel_size=3,
        num_gpu_blocks_override=48,
        worker_extension_cls=EXTENSION,
        **options,
    )
    yield llm
    workers = workers_of(llm)
    llm.llm_engine.shutdown()
    assert not any(worker.is_running() for worker in workers)


def test_a_pipeline_changes_no_bit(world, piped, monkeypatch):
    """With grammars, penalties, logprobs, choices, adapters, chunks and preemption."""
    requests, victims = requests_of(random.Random(1), world.lora), spy_on_preemption(monkeypatch)
    plain = list(map(bits, answer(world.plain, requests)))
    assert piped.llm_engine.info.max_steps_in_flight == 3
    assert list(map(bits, answer(piped, requests))) == plain
    assert victims

    generate(piped, [random_prompt(310, seed) for seed in range(5)], SamplingParams(max_tokens=1))
    assert list(map(bits, answer(piped, requests[:1]))) == plain[:1]
    (hits,) = (m for m in piped.get_metrics() if m.name == "vllm:external_prefix_cache_hits")
    assert hits.value


def test_a_pipeline_searches_beams(world, piped):
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS[:2]]
    found = [
        [(s.tokens, s.cum_logprob) for each in results for s in each.sequences]
        for llm in (world.plain, piped)
        for results in [llm.beam_search(prompts, BeamSearchParams(beam_width=3, max_tokens=6))]
    ]
    assert found[0] == found[1]


def test_a_pipeline_outlives_aborts_and_ctrl_c(world, piped, monkeypatch):
    engine = piped.llm_engine
    for index, prompt in enumerate(PROMPTS):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, SEEDED)
    for _ in range(5):
        engine.step()
    engine.abort_request(map(str, range(len(PROMPTS))))

    def interrupt(masks):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(engine.model_executor, "sample_tokens", interrupt)
    with pytest.raises(KeyboardInterrupt):
        outputs(piped)
    assert outputs(piped) == outputs(world.plain)


def test_a_pipeline_sleeps_and_takes_new_weights(world, piped):
    before = outputs(piped)
    piped.sleep(level=2)
    piped.wake_up()
    assert outputs(piped) == before

    weights = load_file(f"{world.model}/model.safetensors")
    names = ["model.layers.0.mlp.up_proj.weight", "model.layers.3.mlp.up_proj.weight"]
    for llm in (piped, world.plain):
        llm.update_weights({name: -weights[name] for name in names})
    assert outputs(piped) == outputs(world.plain) != before
    for llm in (piped, world.plain):
        llm.update_weights(world.model)
    assert outputs(piped) == before


def test_calls_reach_every_worker_without_pickle(piped):
    described = piped.collective_rpc("describe", kwargs={"scale": torch.tensor(2.0)})
    assert [each["scaled"].tolist() for each in described] == [[0, 0], [2, 2], [4, 4]]
    assert piped.apply_model(in_workers.class_name) == ["Qwen3ForCausalLM"] * 3
    with pytest.raises(RuntimeError, match="Worker 1 raised KeyError: 'rigged'"):
        piped.collective_rpc("refuse", args=[1])
    with pytest.raises(TypeError, match="rank"):
        piped.collective_rpc("refuse")
    with pytest.raises(RequestError, match=r"nothing is pickled. Move it to the top level"):
        piped.apply_model(lambda model: None)
    with pytest.raises(RequestError, match="neither plain data nor a tensor"):
        piped.collective_rpc("describe", args=[object()])
    with pytest.raises(RequestError, match="AdapterLogitsProcessor"):
        outputs(piped, params=SamplingParams(logits_processors=[lambda _, logits: logits]))
    assert outputs(piped)


def test_workers_listen_only_on_loopback(piped):
    found = {c.laddr.ip for worker in workers_of(piped) for c in worker.net_connections()}
    assert found
    assert found <= {"127.0.0.1", "::ffff:127.0.0.1"}


@pytest.mark.slow
def test_tensor_parallel_ranks_speculate_as_one_and_a_killed_one_is_named(world, tmp_path):
    options = {"dtype": "float32", **SMALL}
    head = {"method": "eagle3", "model": save_head(tmp_path, world.model)}
    llm = load(
        world.model,
        tensor_parallel_size=2,
        speculative_config=head,
        worker_extension_cls=EXTENSION,
        **options,
    )
    params = SamplingParams(temperature=0, max_tokens=50, ignore_eos=True)
    assert outputs(llm, params=params) == outputs(load(world.model, **options), params=params)
    assert scripted.counts(llm)[0]

    workers = workers_of(llm)
    if host.usable_cores() == len(host.cores()) > 1 and "OMP_NUM_THREADS" not in os.environ:
        assert not set(workers[0].cpu_affinity()) & set(workers[1].cpu_affinity())
    llm.llm_engine.add_request("", {"prompt_token_ids": PROMPTS[0]}, params)
    llm.llm_engine.step()
    workers[1].kill()
    with pytest.raises(WorkerDiedError, match=r"^Worker 1 was killed by signal 9") as caught:
        llm.llm_engine.step()
    assert caught.value.from_outside
    assert not any(worker.is_running() for worker in workers)


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "^Worker 1 failed. RuntimeError: rigged"),
        ("block", "^Workers 0, 1 had work, and did nothing for 8 s"),
    ],
)
def test_a_worker_that_fails_or_hangs_ends_its_group(world, fault, cause):
    llm = load(world.model, tensor_parallel_size=2, distributed_timeout_seconds=8, **SMALL)
    llm.collective_rpc(in_workers.rig, args=[1, fault])
    with pytest.raises(WorkerDiedError, match=cause) as caught:
        outputs(llm)
    assert not caught.value.from_outside


@pytest.mark.full
def test_ranks_keep_one_token_whatever_a_logits_processor_does(world):
    processors = [in_workers.DiffersByProcess]
    llm = load(world.model, tensor_parallel_size=2, logits_processors=processors, **SMALL)
    outputs(llm, [[5]])
    assert llm.collective_rpc(in_workers.last_tokens, args=[4]) == [[5, 10, 10, 10]] * 2


@pytest.mark.full
def test_a_workers_refusal_ends_the_start(world):
    before = workers_below()
    with pytest.raises(ConfigError, match=r"^Worker .: --kv-cache-memory-bytes asks for"):
        load(world.model, pipeline_parallel_size=2, kv_cache_memory_bytes=1 << 50)
    assert workers_below() == before


@pytest.mark.full
def test_a_pipeline_pools(world):
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    options = {"runner": "pooling", "max_num_batched_tokens": 32, **SMALL}
    alone, piped = (
        [each.outputs.embedding for each in llm.embed(prompts, use_tqdm=False)]
        for llm in (load(world.model, pipeline_parallel_size=n, **options) for n in (1, 2))
    )
    assert piped == alone


@pytest.mark.full
def test_a_pipeline_sees_images(tmp_path):
    model, options = save_qwen(tmp_path), {"max_model_len": 256, "max_num_batched_tokens": 24}
    prompts = [
        {"prompt": f"Look: {QWEN_IMAGE}?", "multi_modal_data": {"image": picture(seed)}}
        for seed in range(3)
    ]
    alone, piped = (
        list(map(bits, llm.generate(prompts, SEEDED, use_tqdm=False)))
        for llm in (LLM(model, pipeline_parallel_size=n, device="cpu", **options) for n in (1, 2))
    )
    assert piped == alone


@pytest.mark.full
def test_no_worker_outlives_a_script_that_is_killed(world, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from minivllm import LLM\n"
        f"llm = LLM({world.model!r}, pipeline_parallel_size=2, skip_tokenizer_init=True)\n"
        "print('ready', flush=True)\n"
        "input()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], **pipes) as process:
        assert process.stdout.readline() == b"ready\n"
        stopped, running = workers_below(process.pid)
        stopped.suspend()
        process.kill()
    wait_for(lambda: is_gone(stopped) and is_gone(running))


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_streams_go_on_after_a_worker_is_lost(world, number, log):
    params = SamplingParams(seed=3, max_tokens=100, ignore_eos=True)
    options = {"pipeline_parallel_size": 2, "distributed_timeout_seconds": 8, "device": "cpu"}
    options["skip_tokenizer_init"] = True  # as in `load`: a tokenizer bars the ids that it lacks
    before = set(workers_below())
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(world.model, **options, **SMALL))
    workers = sorted(set(workers_below()) - before, key=lambda worker: worker.pid)

    async def stream(index):
        prompt, is_first = {"prompt_token_ids": PROMPTS[0] + [index]}, index == 0
        async for output in engine.generate(prompt, params, str(index)):
            token_ids = list(output.outputs[0].token_ids)
            if is_first:
                workers[1].send_signal(number)
                is_first = False
        return token_ids

    async def main():
        return await asyncio.gather(*map(stream, range(4)))

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(engine.shutdown)
        streams = asyncio.run(main())
    alone = generate(load(world.model, **SMALL), [PROMPTS[0] + [i] for i in range(4)], params)
    assert streams == [list(each.outputs[0].token_ids) for each in alone]
    assert ("Worker 1 was killed" if number == signal.SIGKILL else "Worker 1 froze") in log.text
    wait_for(lambda: set(workers_below()) == before and all(map(is_gone, workers)))


@pytest.mark.full
def test_an_idle_server_replaces_a_dead_worker_and_leaves_none_behind(world):
    body = {"prompt": [5, 6, 7], "seed": 1, "max_tokens": 8}
    with serve(world.model, "-tp", 2, "--device", "cpu") as server:
        before = server.post("/v1/completions", body).json()["choices"]
        workers_below(server.process.pid)[0].kill()
        wait_for(lambda: "EngineCore is back" in server.log, 200)
        assert server.post("/v1/completions", body).json()["choices"] == before
        server.process.kill()
        wait_for(lambda: not server.processes())
