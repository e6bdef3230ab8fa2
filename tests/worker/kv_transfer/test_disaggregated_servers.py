"""Real prefill and decode servers behind the router give what one server gives."""

import contextlib
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from benchmarks.servers import SERVE, free_port, launch, serve, wait_for
from minivllm.config.options.secret import VARIABLE
from tests.executor.hosts import make_hosts
from tests.generation import random_prompt

ROUTER = (sys.executable, "-m", "minivllm", "router")
ENV = {VARIABLE: "a secret of the tests", "VLLM_SERVER_DEV_MODE": "1"}
KEY = {"Authorization": "Bearer key"}
SEEDED = {"seed": 3, "temperature": 0.8, "ignore_eos": True}
COMPLETION = SEEDED | {"max_tokens": 6, "logprobs": 2, "return_token_ids": True}


def flags(role, *others, **keys):
    config = json.dumps({"kv_connector": "NixlConnector", "kv_role": role} | keys)
    small = ("--device", "cpu", "--num-threads", 1, "--num-gpu-blocks-override", 256)
    named = ("--served-model-name", "tiny", "--api-key", "key", "--enable-prompt-tokens-details")
    return (*small, *named, *others, *(("--kv-transfer-config", config) if role else ()))


@contextlib.contextmanager
def deploy(model, producer_flags=(), consumer_flags=()):
    with (
        serve(model, *flags("kv_producer", *producer_flags), env=ENV, wait=False) as producer,
        serve(model, *flags("kv_consumer", *consumer_flags), env=ENV, wait=False) as consumer,
    ):
        port = free_port()
        command = [*ROUTER, "--prefill", producer.url, "--decode", consumer.url, "--port", port]
        with launch(command, port) as router:
            router.wait_until_ready("Routing on")
            producer.wait_until_ready()
            consumer.wait_until_ready()
            wait_for(lambda: router.get("/health").json() == {"prefill": 1, "decode": 1})
            yield producer, consumer, router


@pytest.fixture(scope="module")
def servers(tiny_llama):
    with deploy(tiny_llama) as servers:
        yield servers


def alone(server, path, body):
    """With an empty cache and no kv_transfer_params, a decoder is one ordinary instance."""
    wait_for(lambda: server.post("/reset_prefix_cache", headers=KEY).json()["success"])
    reply = server.post(path, body, headers=KEY)
    assert reply.status_code == 200, reply.text
    return reply


def complete(server, prompt, **fields):
    reply = server.post("/v1/completions", COMPLETION | {"prompt": prompt} | fields, headers=KEY)
    assert reply.status_code == 200, reply.text
    return reply.json()


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def counters(server):
    names = ("iteration_tokens_total_sum", "external_prefix_cache_hits_total")
    return [server.metric(name) for name in names]


@pytest.mark.slow
def test_the_decoder_computes_only_the_last_block(servers):
    _, consumer, router = servers
    prompt, before = random_prompt(1000), counters(consumer)
    reply = complete(router, prompt)
    computed, pulled = (b - a for a, b in zip(before, counters(consumer), strict=True))

    assert (pulled, cached(reply)) == (992, 992)
    assert computed == 8 + 5  # the prompt's end, and each token of the output but the last
    wanted = alone(consumer, "/v1/completions", COMPLETION | {"prompt": prompt}).json()
    assert (reply["choices"], cached(wanted)) == (wanted["choices"], 0)


@pytest.mark.slow
def test_the_requests_of_vllms_proxy(servers):
    producer, consumer, _ = servers
    prompts = [random_prompt(100, seed) for seed in (1, 2)]
    asked = {"do_remote_decode": True, "do_remote_prefill": False}
    asked |= dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])
    first = complete(producer, prompts, n=2, max_tokens=1, stream=False, kv_transfer_params=asked)
    reply = complete(consumer, prompts, n=2, kv_transfer_params=first["kv_transfer_params"])

    wanted = alone(consumer, "/v1/completions", COMPLETION | {"prompt": prompts, "n": 2}).json()
    assert (reply["choices"], cached(reply)) == (wanted["choices"], 2 * 96)
    streamed = {"prompt": "a", "stream": True, "kv_transfer_params": asked}
    assert "needs stream: false" in producer.post("/v1/completions", streamed, headers=KEY).text


def text_of(reply):
    """The text of any API's reply, whole or streamed."""

    def texts(node):
        if isinstance(node, dict):
            node = [v for k, v in node.items() if k in TEXT_FIELDS]
        return node if isinstance(node, str) else "".join(map(texts, node or ()))

    events = [line[6:] for line in reply.text.splitlines() if line.startswith("data: {")]
    return texts([json.loads(event) for event in events or [reply.text]])


TEXT_FIELDS = ("choices", "message", "delta", "content", "text", "output")
TALK = [{"role": "user", "content": "Tell me about the sea. " * 10}]
BODIES = {
    "/v1/completions": {"prompt": TALK[0]["content"], "max_tokens": 6, "min_tokens": 3},
    "/v1/chat/completions": {"messages": TALK, "max_completion_tokens": 6},
    "/v1/responses": {"input": TALK, "max_output_tokens": 6},
    "/v1/messages": {"messages": TALK, "max_tokens": 6},
}


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_each_api(servers, path, stream):
    producer, consumer, router = servers
    body = BODIES[path] | SEEDED | {"stream": stream, "cache_salt": f"{path} {stream}"}
    pulled, generated = counters(consumer)[1], producer.metric("generation_tokens_total")
    reply = router.post(path, body, headers=KEY)

    assert counters(consumer)[1] - pulled >= 48
    assert producer.metric("generation_tokens_total") - generated == 1
    assert text_of(reply) == text_of(wanted := alone(consumer, path, body)) != ""
    assert reply.headers["content-type"] == wanted.headers["content-type"]


@pytest.mark.slow
def test_keys_errors_and_other_routes_pass_through(servers):
    _, consumer, router = servers
    for body, headers, status in (
        ({"prompt": "a"}, {}, 401),
        ({"prompt": "a", "model": "other"}, KEY, 404),
        ({"prompt": "a", "n": 0}, KEY, 400),
        ([], KEY, 400),
    ):
        ours, theirs = (
            s.post("/v1/completions", body, headers=headers) for s in (router, consumer)
        )
        assert (ours.status_code, ours.json()) == (status, theirs.json())
    assert router.get("/v1/models", headers=KEY).json()["data"][0]["id"] == "tiny"
    assert router.post("/tokenize", {"prompt": "a"}, headers=KEY).json()["count"] == 1
    assert "each instance" in router.post("/reset_prefix_cache", headers=KEY).text


@pytest.mark.slow
def test_a_killed_prefill_instance_is_survived(servers):
    """Last, as it spends the servers."""
    producer, consumer, router = servers
    prompts = [random_prompt(500, seed) for seed in range(10, 34)]
    asked = {"do_remote_decode": True}
    orphan = complete(producer, prompts[0], kv_transfer_params=asked)["kv_transfer_params"]
    with ThreadPoolExecutor(4) as clients:
        replies = [clients.submit(complete, router, prompt) for prompt in prompts[2:]]
        assert cached(replies[0].result()) == 496
        for process in producer.processes():
            process.kill()
        wait_for(lambda: not producer.processes())
    late = [complete(consumer, prompts[0], kv_transfer_params=orphan), complete(router, prompts[1])]

    assert [*map(cached, late)] == [0, 0]
    assert router.get("/health").json() == {"prefill": 0, "decode": 1}
    wanted = alone(consumer, "/v1/completions", COMPLETION | {"prompt": prompts}).json()["choices"]
    ours = [reply["choices"][0] for reply in late + [reply.result() for reply in replies]]
    assert [each | {"index": number} for number, each in enumerate(ours)] == wanted


TP, PP, DP = ("-tp", 2), ("-pp", 2), ("-dp", 2)


@pytest.mark.full
@pytest.mark.parametrize(
    ("producer_flags", "consumer_flags", "pulled"),
    [(TP, TP, 96), (PP, PP, 96), (DP, DP, 96), (TP, (), 0)],
    ids=["tp", "pp", "dp", "unequal"],
)
def test_parallel_instances(tiny_llama, producer_flags, consumer_flags, pulled):
    prompts = [random_prompt(100, seed) for seed in range(6)]
    with deploy(tiny_llama, producer_flags, consumer_flags) as (_, consumer, router):
        reply = complete(router, prompts)
        wanted = alone(consumer, "/v1/completions", COMPLETION | {"prompt": prompts}).json()
        assert (reply["choices"], cached(reply)) == (wanted["choices"], 6 * pulled)
        assert consumer.log.count("tensor parallel size (2 there, 1 here)") == (not pulled)


@pytest.mark.full
def test_across_two_hosts(tiny_llama, tmp_path):
    copy = shutil.copytree(tiny_llama, tmp_path / "copy")
    with make_hosts(2) as (near, far), contextlib.ExitStack() as stack:

        def start(host, *command):
            port = free_port()
            return stack.enter_context(host.launch([*command, "--port", port], port, ENV))

        everywhere = "0.0.0.0" if far.is_isolated else far.address
        own = flags("kv_producer", "--host", far.address, kv_ip=everywhere)
        producer = start(far, *SERVE, copy, *own)
        limit = {"kv_transfer_timeout": 3}
        own = flags("kv_consumer", kv_connector_extra_config=limit)
        consumer, plain = (start(near, *SERVE, tiny_llama, *f) for f in (own, flags(None)))
        url = f"http://{far.address}:{producer.port}"
        router = start(near, *ROUTER, "--prefill", url, "--decode", consumer.url)
        stack.enter_context(near.entered())
        for server in (producer, consumer, plain):
            server.wait_until_ready()
        router.wait_until_ready("Routing on")
        wait_for(lambda: router.get("/health").json() == {"prefill": 1, "decode": 1})

        first, second = random_prompt(1000), random_prompt(1000, seed=1)
        reply = complete(router, first)
        assert (reply["choices"], cached(reply)) == (complete(plain, first)["choices"], 992)

        if far.is_isolated:
            body = {"prompt": second, "kv_transfer_params": {"do_remote_decode": True}}
            offer = httpx.post(f"{url}/v1/completions", json=body, headers=KEY, trust_env=False)
            far.ip("link set eth0 down")
            reply = complete(
                consumer, second, kv_transfer_params=offer.json()["kv_transfer_params"]
            )
            assert (reply["choices"], cached(reply)) == (complete(plain, second)["choices"], 0)
