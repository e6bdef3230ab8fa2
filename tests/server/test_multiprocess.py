"""--api-server-count, through real processes. Each call here opens a connection of its own, and
connections are dealt out in turn, so two calls in a row reach both servers."""

import contextlib
import json
import os
import re
import signal
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.servers import SERVE, launch, serve, wait_for
from minivllm.config.options.server_args import ServerArgs
from minivllm.protocol.errors import ConfigError
from tests.lora.adapters import save_adapter
from tests.server.conftest import (
    ENDLESS,
    HELLO,
    LONG_CONTEXT,
    events,
    open_request,
    refusal,
    wait_until_idle,
)

FLAGS = ("--api-server-count", "2", "--num-threads", "1", "--dtype", "float32", *LONG_CONTEXT)
ENV = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
API_SERVER = "minivllm.server.multiprocess.child"
COMPLETIONS = "/v1/completions"
SEEDED = {"prompt": "Once upon a time", "max_tokens": 24, "seed": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def adapter(tiny_llama, tmp_path_factory):
    save_adapter(tiny_llama, folder := tmp_path_factory.mktemp("adapter"))
    return str(folder)


@pytest.fixture(scope="module")
def server(tiny_llama, adapter):
    flags = ("--max-num-queued-reqs", "4", "--lora-modules", f"first={adapter}")
    with serve(tiny_llama, *FLAGS, *flags, env=ENV) as running:
        yield running
        assert "Traceback" not in running.log


def api_servers(server):
    return [p for p in server.processes() if API_SERVER in p.cmdline()]


def load_of(process, port):
    """Its connections from clients."""
    return sum(c.laddr.port == port for c in process.net_connections("tcp"))


def complete(server, **fields):
    response = server.post(COMPLETIONS, SEEDED | fields)
    assert response.status_code == 200, response.text
    return response.json()


def text(server, **fields):
    return complete(server, **fields)["choices"][0]["text"]


def from_both(ask):
    first, second = ask(), ask()
    assert first == second
    return first


def samples(server):
    families = text_string_to_metric_families(server.get("/metrics").text)
    return {
        (sample.name, *sorted(sample.labels.items())): sample.value
        for family in families
        if family.name.startswith("vllm:") and family.type in ("counter", "histogram")
        for sample in family.samples
    }


@contextlib.contextmanager
def endless_requests(server, count, **fields):
    wait_until_idle(server)
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            body = {"prompt": "Hi", "stream": True} | fields
            stack.enter_context(open_request(server, COMPLETIONS, body))
        wait_for(lambda: server.metric("num_requests_running") == count)
        yield
    wait_until_idle(server)


@contextlib.contextmanager
def streams(server, count):
    """The lines of streams that have begun."""
    body = {"prompt": "Hi", "stream": True} | ENDLESS
    with contextlib.ExitStack() as stack:
        options = {"json": body, "timeout": 120, "trust_env": False}
        requests = [httpx.stream("POST", server.url + COMPLETIONS, **options) for _ in range(count)]
        lines = [filter(None, stack.enter_context(each).iter_lines()) for each in requests]
        assert all(next(each).startswith("data: ") for each in lines)
        yield lines


def test_connections_spread_and_gauges_load_and_limits_are_for_the_whole(server):
    with endless_requests(server, 4):
        wait_for(lambda: [load_of(p, server.port) for p in api_servers(server)] == [2, 2])
        assert from_both(lambda: server.metric("num_requests_running")) == 4
        assert from_both(lambda: server.get("/load").json()) == {"server_load": 4}
        for _ in range(2):
            assert "4 requests open" in refusal(server.post(COMPLETIONS, SEEDED), 429)["message"]


def test_counters_are_the_sum_of_what_clients_were_sent(server):
    whole = text(server)
    stop = whole[len(whole) // 2 :][:4]
    names = ("prompt_tokens_total", "generation_tokens_total", "e2e_request_latency_seconds_count")
    before = [server.metric(name) for name in names]

    replies = [complete(server, **fields) for fields in ({}, {"n": 2}, *[{"stop": stop}] * 2)]

    assert replies[2]["choices"] == replies[3]["choices"]
    assert replies[2]["choices"][0]["text"] == whole[: whole.index(stop)]
    sent = [sum(r["usage"][f"{kind}_tokens"] for r in replies) for kind in ("prompt", "completion")]
    after = [server.metric(name) for name in names]
    assert [new - old for new, old in zip(after, before, strict=True)] == [*sent, 5]
    wait_until_idle(server)
    assert from_both(lambda: samples(server))


def test_streams_and_logprobs_are_the_same_from_each_server(server):
    choice = from_both(lambda: complete(server, logprobs=2, prompt_logprobs=1)["choices"])[0]
    assert len(choice["logprobs"]["top_logprobs"]) == 24
    assert all(choice["prompt_logprobs"][1:])
    assert len(choice["prompt_logprobs"]) == 4
    for _ in range(2):
        chunks = events(server.post(COMPLETIONS, SEEDED | {"stream": True}).text)
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]


def test_servers_do_not_draw_the_same_seeds(server):
    assert len({text(server, seed=None) for _ in range(6)}) == 6


def test_each_server_can_send_grammars_again_and_again(server):
    for word in ("red", "green", "blue", "gray"):
        assert text(server, structured_outputs={"choice": [word]}, ignore_eos=False) == word


def test_a_stored_response_is_known_to_every_server(server):
    body = {"input": HELLO, "max_output_tokens": 16}
    first = server.post("/v1/responses", body).json()
    route = f"/v1/responses/{first['id']}"
    assert from_both(lambda: server.get(route).json()) == first
    follow = body | {"previous_response_id": first["id"]}
    length = from_both(lambda: server.post("/v1/responses", follow).json()["usage"]["input_tokens"])
    assert length > first["usage"]["input_tokens"]

    assert httpx.delete(server.url + route, trust_env=False).json()["deleted"]

    assert from_both(lambda: refusal(server.get(route), 404))["param"] == "response_id"
    surrogate = json.dumps(body | {"previous_response_id": "\ud800"})
    headers = {"Content-Type": "application/json"}
    assert server.post("/v1/responses", content=surrogate, headers=headers).status_code < 500


def test_an_adapter_that_one_server_loads_is_served_by_all(server, adapter):
    tuned = from_both(lambda: text(server, model="first"))
    assert tuned != text(server)
    body = {"lora_name": "second", "lora_path": adapter}

    assert server.post("/v1/load_lora_adapter", body).status_code == 200
    assert from_both(lambda: text(server, model="second")) == tuned
    again = from_both(lambda: refusal(server.post("/v1/load_lora_adapter", body)))
    assert "already been loaded" in again["message"]
    nowhere = {"lora_name": "third", "lora_path": f"{adapter}/nowhere"}
    assert refusal(server.post("/v1/load_lora_adapter", nowhere), 404)["param"] == "lora_path"

    assert server.post("/v1/unload_lora_adapter", {"lora_name": "second"}).status_code == 200
    from_both(lambda: refusal(server.post(COMPLETIONS, SEEDED | {"model": "second"}), 404))


def test_a_pause_aborts_the_streams_of_all_servers_and_holds_new_requests(server):
    expected = text(server)
    with streams(server, 2) as opened, ThreadPoolExecutor(2) as threads:
        server.post("/pause")
        for lines in opened:
            assert '"finish_reason":"abort"' in list(lines)[-2]
        assert from_both(lambda: server.get("/is_paused").json()) == {"is_paused": True}
        held = [threads.submit(text, server) for _ in range(2)]
        wait_for(lambda: server.get("/load").json() == {"server_load": 2})
        server.post("/resume")
        assert [reply.result() for reply in held] == [expected] * 2


def test_sleep_and_its_errors_are_the_same_from_each_server(server):
    assert from_both(lambda: refusal(server.post("/sleep?level=7")))["param"] == "level"
    assert server.post("/sleep").status_code == 200
    assert from_both(lambda: server.get("/health/ready").status_code) == 503
    assert from_both(lambda: server.get("/health").status_code) == 200
    assert server.post("/wake_up").status_code == 200
    assert from_both(lambda: server.get("/health/ready").status_code) == 200


def test_a_weight_update_reaches_the_engine_from_any_server(server, tiny_llama):
    expected = text(server)
    binary = {"Content-Type": "application/octet-stream"}
    with open(f"{tiny_llama}/model.safetensors", "rb") as file:
        assert server.post("/start_weight_update").status_code == 200
        assert server.post("/update_weights", content=file.read(), headers=binary).is_success
    assert server.post("/finish_weight_update", {"weight_version": "v2"}).status_code == 200
    assert from_both(lambda: server.get("/weight_info").json()) == {"weight_version": "v2"}
    assert text(server) == expected


def test_values_that_no_message_can_hold_are_the_clients_fault(server, adapter):
    for rank in (1, 2**70):
        refusal(server.post(COMPLETIONS, SEEDED, headers={"X-data-parallel-rank": str(rank)}))
    body = json.dumps({"lora_name": "\ud800", "lora_path": adapter})
    headers = {"Content-Type": "application/json"}
    refusal(server.post("/v1/load_lora_adapter", content=body, headers=headers))
    wait_until_idle(server)


def test_the_port_is_not_shared_with_another_program(server):
    with socket.socket() as other:
        other.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        with pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", server.port))


@pytest.mark.slow
def test_a_dead_server_loses_its_requests_and_no_count_and_is_replaced(server):
    expected = text(server)
    with endless_requests(server, 4):
        before, (victim, survivor) = samples(server), api_servers(server)
        victim.kill()

        wait_for(lambda: "was killed by signal 9" in server.log)
        wait_for(lambda: server.metric("num_requests_running") == 2)
        after = samples(server)
        assert all(after[key] >= value for key, value in before.items())
        assert sum(after[k] - before[k] for k in before if ("finished_reason", "abort") in k) == 2
        assert text(server, n=2) == expected  # in the places that the dead one held

    def reaches_new_server():
        with httpx.Client(trust_env=False) as client:
            assert client.post(server.url + COMPLETIONS, json=SEEDED, timeout=120).is_success
            return any(load_of(p, server.port) for p in api_servers(server) if p != survivor)

    wait_for(reaches_new_server)
    assert from_both(lambda: text(server, model="first")) != expected


def test_sigterm_drains_all_servers_and_leaves_nothing(server):
    """It ends the module's server."""
    expected = text(server)
    server.post("/pause")
    with ThreadPoolExecutor(2) as threads:
        held = [threads.submit(text, server) for _ in range(2)]
        wait_for(lambda: server.get("/load").json() == {"server_load": 2})
        for process in server.processes():  # as systemd does
            process.terminate()
        wait_for(lambda: "for 2 open requests" in server.log)
        assert from_both(lambda: server.get("/health/ready").status_code) == 503
        from_both(lambda: refusal(server.post(COMPLETIONS, SEEDED), 503))
        server.post("/resume")
        assert [reply.result() for reply in held] == [expected] * 2
    assert server.process.wait(60) == 0
    assert not server.processes()
    assert server.log.count("Serving ") == server.log.count("Waiting up to") == 1


@pytest.mark.parametrize("fields", [{"grpc": True}, {"headless": True}])
def test_modes_without_http_are_refused(fields):
    with pytest.raises(ConfigError, match="--api-server-count") as error:
        ServerArgs(api_server_count=2, **fields).validate()
    assert f"--{next(iter(fields))}" in str(error.value)


@pytest.mark.full
def test_two_replicas_give_one_servers_answers_and_survive_a_replicas_death(tiny_llama):
    bodies = [{"seed": seed, "max_tokens": 1500, "stop": "never said"} for seed in range(6)]
    with serve(tiny_llama, *FLAGS[2:]) as alone, ThreadPoolExecutor(6) as threads:
        expected = list(threads.map(lambda body: text(alone, **body), bodies))
    with serve(tiny_llama, *FLAGS, "-dp", "2", env=ENV) as server, ThreadPoolExecutor(6) as threads:
        replies = [threads.submit(text, server, **body) for body in bodies]
        wait_for(lambda: server.metric("generation_tokens_total") > 100)
        server.post("/pause?mode=keep")
        assert server.get("/load").json()["server_load"] > 0
        next(p for p in server.processes() if "core_process" in " ".join(p.cmdline())).kill()
        wait_for(lambda: server.metric("engine_core_restarts_total") == 1)
        server.post("/resume")

        assert [reply.result() for reply in replies] == expected
        assert from_both(lambda: server.metric("generation_tokens_total")) == 6 * 1500
        wait_for(lambda: "tokens/s" in server.log)
        assert "Traceback" not in server.log


@pytest.mark.full
def test_tls_and_a_key_on_a_unix_socket_and_a_second_ctrl_c(tiny_llama, tmp_path):
    pem, path = tmp_path / "both.pem", tmp_path / "socket"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost"
    try:
        subprocess.run([*make.split(), "-keyout", pem, "-out", pem], check=True)
    except FileNotFoundError:
        pytest.skip("needs openssl")
    flags = ("--uds", path, "--ssl-certfile", pem, "--api-key", "sesame")
    transport = httpx.HTTPTransport(uds=str(path), verify=ssl.create_default_context(cafile=pem))
    client = httpx.Client(transport=transport, base_url="https://localhost", timeout=120)
    with serve(tiny_llama, *FLAGS, *flags) as server, client, contextlib.ExitStack() as stack:
        with socket.socket(socket.AF_UNIX) as plain:
            plain.connect(str(path))
            plain.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            assert b"HTTP" not in plain.recv(100)
        assert client.get("/v1/models").status_code == 401
        assert not any("sesame" in p.cmdline() for p in api_servers(server))
        body = {"prompt": "Hi", "stream": True} | ENDLESS
        options = {"json": body, "headers": {"x-api-key": "sesame"}}
        opened = [stack.enter_context(client.stream("POST", COMPLETIONS, **options)) for _ in "ab"]
        with ThreadPoolExecutor(2) as threads:
            replies = threads.map(httpx.Response.read, opened)
            os.killpg(server.process.pid, signal.SIGINT)
            wait_for(lambda: "for 2 open requests" in server.log)
            os.killpg(server.process.pid, signal.SIGINT)
            assert all(b"The engine was shut down." in reply[-300:] for reply in replies)
        assert server.process.wait(60) == 0
        assert not server.processes()
        assert not path.exists()
        assert "Traceback" not in server.log


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("is_ready", [False, True])
def test_the_end_of_the_main_process_leaves_nothing(tiny_llama, tmp_path, number, is_ready):
    with serve(tiny_llama, *FLAGS, env={"TMPDIR": str(tmp_path)}, wait=is_ready) as server:
        wait_for(lambda: len(api_servers(server)) == 2)
        if is_ready and number == signal.SIGKILL:
            api_servers(server)[0].suspend()
        os.killpg(server.process.pid, number)
        assert server.process.wait(60) == (0 if number == signal.SIGINT else -number)
        wait_for(lambda: not server.processes())
        assert not list(tmp_path.glob("minivllm*")) + list(tmp_path.glob("tmp*"))
        assert "Traceback" not in server.log


@pytest.mark.full
def test_too_many_deaths_end_the_whole(tiny_llama):
    with serve(tiny_llama, *FLAGS, "--max-core-restarts", "1") as server:
        first, second = api_servers(server)
        first.kill()
        wait_for(lambda: "Restart 1 of at most 1" in server.log)
        second.kill()
        assert server.process.wait(60) == 1
        assert re.search(r"error: API server \d was killed .* --max-core-restarts", server.log)
        assert not server.processes()


@pytest.mark.full
def test_a_frozen_server_is_passed_over_and_then_replaced(tiny_llama):
    with serve(tiny_llama, *FLAGS, "--core-freeze-timeout", "8") as server:
        frozen = api_servers(server)[0]
        frozen.suspend()

        def answers():
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"{server.url}/health", timeout=1, trust_env=False).is_success

        wait_for(lambda: answers() and answers())
        assert frozen.is_running()
        wait_for(lambda: "silent for 8 s (--core-freeze-timeout). Restart 1" in server.log)
        wait_for(lambda: len(api_servers(server)) == 2)
        assert not frozen.is_running()


@pytest.mark.full
def test_an_engine_that_is_dead_for_good_ends_every_stream(tiny_llama):
    with serve(tiny_llama, *FLAGS, "--max-core-restarts", "0") as server:
        with streams(server, 2) as opened:
            next(p for p in server.processes() if "core_process" in " ".join(p.cmdline())).kill()
            for lines in opened:
                assert any("was killed by signal 9" in line for line in lines)
        assert server.process.wait(60) == 1
        assert not server.processes()


@pytest.mark.full
def test_a_failure_to_start_in_every_server_is_told_once(tiny_llama, tmp_path):
    (tmp_path / "picky.py").write_text(
        "import sys\n"
        "from minivllm.protocol.errors import ConfigError\n"
        "from tests.sampling.processors import MinP\n"
        f"if {API_SERVER!r} in sys.argv:\n"
        "    raise ConfigError('Not in an API server.')\n"
    )
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.getcwd()])}
    command = [*SERVE, tiny_llama, *FLAGS, "--port", "0", "--logits-processors", "picky:MinP"]
    with launch(command, env=env) as server:
        assert server.process.wait(200) == 1
        assert server.log.count("Not in an API server.") == 1
        assert "Traceback" not in server.log
        assert not server.processes()
