"""A server that is killed while it writes leaves nothing that the next one gets wrong."""

import contextlib
import json
import random
import re
import threading
import time

import httpx
import pytest

from benchmarks import kv_offload
from benchmarks.servers import serve, wait_for
from minivllm import SamplingParams
from tests.generation import generate, load, random_prompt
from tests.worker.kv_transfer.helpers import PROMPT, block_files, on_disk

OPTIONS = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "logprobs": 0}


def serve_on(model, folder, *flags):
    flags += ("--device", "cpu", "--num-threads", 1, "--num-gpu-blocks-override", 256)
    flags += ("--kv-transfer-config", json.dumps(on_disk(folder)), "--enable-prompt-tokens-details")
    return serve(model, *flags, env={"VLLM_SERVER_DEV_MODE": "1"})


def ask(server, prompt):
    """The logprobs, and the cached tokens."""
    reply = server.post("/v1/completions", {"prompt": prompt, **OPTIONS}).json()
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["logprobs"]["token_logprobs"], cached


def computed(model, prompts):
    llm = load(model, skip_tokenizer_init=False, num_gpu_blocks_override=256, num_threads=1)
    choices = [result.outputs[0] for result in generate(llm, prompts, SamplingParams(**OPTIONS))]
    return [[e[t].logprob for e, t in zip(c.logprobs, c.token_ids, strict=True)] for c in choices]


def kill(server):
    for process in reversed(server.processes()):
        process.kill()
    wait_for(lambda: not server.processes())


@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_file(tiny_llama, tmp_path):
    (expected,) = computed(tiny_llama, [PROMPT])
    stall = ("--worker-extension-cls", "tests.worker.kv_transfer.stalling_disk.Extension")
    with serve_on(tiny_llama, tmp_path, *stall) as server:
        assert ask(server, PROMPT) == (expected, 0)
        wait_for(lambda: len(block_files(tmp_path)) == 3)
        wait_for(lambda: [file.stat().st_size for file in tmp_path.glob("*/*.tmp")] == [86 + 4096])
        kill(server)

    with serve_on(tiny_llama, tmp_path) as server:
        assert ask(server, PROMPT) == (expected, 48)
        assert server.metric("external_prefix_cache_hits_total") == 48
        assert server.post("/reset_prefix_cache").json() == {"success": True}
        assert ask(server, PROMPT) == (expected, 96)
        assert server.post("/reset_prefix_cache?reset_external=true").json() == {"success": True}
        assert ask(server, PROMPT) == (expected, 0)
    assert (server.process.returncode, len(block_files(tmp_path))) == (0, 6)


@pytest.mark.full
def test_kills_at_random_moments(tiny_llama, tmp_path):
    rng, prompts = random.Random(0), [random_prompt(1000, seed) for seed in range(200)]
    sent, num_cached = [], 0

    def write_on(server):
        with contextlib.suppress(httpx.HTTPError, KeyError):
            for prompt in prompts[len(sent) :]:
                sent.append(prompt)
                ask(server, prompt)

    for _ in range(5):
        expected = computed(tiny_llama, sent[-3:]) if sent else []
        with serve_on(tiny_llama, tmp_path) as server:
            answers = [ask(server, prompt) for prompt in sent[-3:]]
            assert [logprobs for logprobs, _ in answers] == expected
            num_cached += sum(cached for _, cached in answers)
            enough = len(block_files(tmp_path)) + 200
            (writer := threading.Thread(target=write_on, args=(server,))).start()
            wait_for(lambda enough=enough: len(list(tmp_path.glob("*/*.kv"))) > enough)
            time.sleep(rng.random() / 50)
            kill(server)
            writer.join()
    assert num_cached > 4 * 1000


@pytest.mark.full
def test_the_benchmark_reports_its_ratio(tiny_llama, capsys):
    assert kv_offload.main(["--model", tiny_llama, "--tokens", "200", "--repeats", "1"]) == 0
    assert re.search(r"Restored.*\| 192 \|.* [\d.]+× \|", capsys.readouterr().out)
