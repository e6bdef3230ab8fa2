"""How the server starts, fails to start, and ends."""

import os
import runpy
import shlex
import shutil
import signal
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest

from benchmarks.servers import READY, SERVE, free_port, launch, serve, wait_for
from tests import ROOT
from tests.checkpoints import save_tiny
from tests.server.conftest import ENDLESS, LONG_CONTEXT, events, refusal

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai, of text completions

EXAMPLES = ROOT / "examples"
BARE = ("--skip-tokenizer-init", *LONG_CONTEXT)  # starts sooner


@pytest.fixture(scope="module")
def bare_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("bare"))


def exit_status(server):
    """Waits for the end, which must leave no traceback and no child."""
    status = server.process.wait(120)
    assert "Traceback" not in server.log
    assert server.processes() == []
    return status


def failure(model, *flags):
    """The message of a server that cannot start."""
    with serve(model, *flags, wait=False) as server:
        assert exit_status(server) not in (0, None)
        assert server.log.count("error: ") == 1, server.log
        return server.log.split("error: ")[1]


def core_of(server):
    (core,) = (process for process in server.processes() if process.pid != server.process.pid)
    return core


def endless_stream(server):
    client = server.client()
    stream = client.completions.create(model="", prompt=[5], stream=True, extra_body=ENDLESS)
    next(stream)
    return stream


@pytest.mark.slow
def test_vllms_api_server_command_serves_a_real_model(smollm, monkeypatch, capsys):
    port = free_port()
    command = [sys.executable, "-m", "minivllm.entrypoints.openai.api_server", "--model", smollm]
    command += ["--served-model-name", "smol", "--host", "127.0.0.1", "--port", port]
    command += ["--gpu-memory-utilization", "0.90", "--max-model-len", "4096"]
    with launch(command, port, env={"VLLM_API_KEY": "secret"}) as server:
        server.wait_until_ready()
        curl = shlex.split(server.log.splitlines()[-1].replace("$API_KEY", "secret"))
        headers = dict(curl[i + 1].split(": ") for i, word in enumerate(curl) if word == "-H")
        reply = server.post(curl[1].removeprefix(server.url), content=curl[-1], headers=headers)
        assert reply.json()["model"] == "smol"
        assert server.get("/v1/models").status_code == 401

        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "secret")
        for example in ("openai_chat.py", "openai_completions.py"):
            runpy.run_path(str(EXAMPLES / example))
            assert "Paris" in capsys.readouterr().out

        os.killpg(server.process.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
        assert exit_status(server) == 0


def test_an_unknown_model(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "Check the name" in failure("nobody/no-such-model")
    assert "There is no folder" in failure("./no-such-folder")


@pytest.mark.slow
def test_an_unsupported_architecture(bare_model):
    overrides = '{"architectures": ["OddForCausalLM"], "model_type": "odd"}'
    assert "OddForCausalLM" in failure(bare_model, *BARE, "--hf-overrides", overrides)


@pytest.mark.slow
def test_a_truncated_weight_file(bare_model, tmp_path):
    weights = shutil.copytree(bare_model, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    assert "model.safetensors" in failure(weights.parent, *BARE)


@pytest.mark.slow
def test_too_little_memory(bare_model):
    flags = ("--max-model-len", "1000", "--kv-cache-memory-bytes", "64K")
    assert "--max-model-len" in failure(bare_model, *BARE, *flags)


def test_a_busy_port_fails_before_the_model_is_looked_at():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        message = failure("./no-such-folder", "--port", taken.getsockname()[1])
    assert "pass another --port" in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--max-modle-len", "5"], "Did you mean --max-model-len?"),
        (["--max-num-seqs", "0"], "--max-num-seqs must be at least 1"),
        (["--chat-template", "./missing.jinja"], "missing.jinja"),
        (["--ssl-certfile", "missing.pem"], "missing.pem"),
    ],
)
def test_a_wrong_flag(tiny_llama, flags, expected):
    assert expected in failure(tiny_llama, *flags)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_loading_leaves_no_child(tiny_llama, number):
    with serve(tiny_llama, wait=False) as server:
        wait_for(lambda: len(server.processes()) > 1)
        server.process.send_signal(number)
        if number == signal.SIGKILL:
            wait_for(lambda: not server.processes())
        assert exit_status(server) == (-number if number == signal.SIGKILL else 0)
        assert READY not in server.log


def test_the_port_is_claimed_but_closed_during_loading(tiny_llama):
    with serve(tiny_llama, wait=False) as server:
        wait_for(lambda: len(server.processes()) > 1)
        server.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(httpx.ConnectError):
                server.get("/health")
            assert "pass another --port" in failure(tiny_llama, "--port", server.port)
        finally:
            server.process.send_signal(signal.SIGCONT)


@pytest.mark.slow
def test_sigterm_ends_open_streams_with_an_error(bare_model):
    with serve(bare_model, *BARE, "--shutdown-timeout", "0.2") as server:
        stream = endless_stream(server)
        server.process.terminate()
        with pytest.raises(openai.APIError) as caught:
            list(stream)
        assert caught.value.body["code"] == 503
        assert exit_status(server) == 0
    # The port is free again at once, so this gets as far as the model.
    assert "There is no folder" in failure("./no-such-folder", "--port", server.port)


def test_sigterm_stops_admission_and_lets_open_requests_finish(bare_model):
    body = {"prompt": [5], "max_tokens": 50, "ignore_eos": True, "return_token_ids": True}
    with (
        serve(bare_model, *BARE, "--shutdown-timeout", "500") as server,
        ThreadPoolExecutor() as pool,
    ):
        assert server.get("/health/ready").status_code == 200
        core = core_of(server)
        core.suspend()  # holds the requests open
        whole, streamed = (
            pool.submit(server.post, "/v1/completions", body | {"stream": stream})
            for stream in (False, True)
        )
        wait_for(lambda: server.get("/load").json() == {"server_load": 2})

        server.process.terminate()
        wait_for(lambda: server.get("/health/ready").status_code == 503)
        assert server.get("/health").status_code == 200
        late = server.post("/v1/completions", body)
        assert "shutting down" in refusal(late, 503)["message"]
        assert "Retry-After" in late.headers
        core.terminate()  # as a supervisor does to the whole group
        core.resume()

        assert whole.result().json()["usage"]["completion_tokens"] == 50
        assert sum(len(e["choices"][0]["token_ids"]) for e in events(streamed.result().text)) == 50
        assert exit_status(server) == 0


@pytest.mark.slow
def test_a_second_signal_does_not_wait_even_for_a_client_that_never_reads(bare_model):
    with serve(bare_model, *BARE, "--shutdown-timeout", "500") as server, endless_stream(server):
        server.process.terminate()
        wait_for(lambda: "Signal again" in server.log)
        server.process.send_signal(signal.SIGINT)
        assert exit_status(server) == 0


@pytest.mark.slow
def test_when_the_core_dies_for_good_everyone_is_told(bare_model):
    with serve(bare_model, *BARE, "--max-core-restarts", "0") as server:
        stream = endless_stream(server)
        core_of(server).kill()
        with pytest.raises(openai.APIError) as caught:
            list(stream)
        assert caught.value.body["code"] == 503
        assert [server.get(route).status_code for route in ("/health", "/health/ready")] == [
            503
        ] * 2
        refusal(server.post("/v1/completions", {"prompt": [5]}), 503)
        assert exit_status(server) == 1
        assert "killed by signal 9" in server.log.split("minivllm: error: ")[1]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_on_a_unix_socket(bare_model, tmp_path):
    key, certificate, path = (str(tmp_path / name) for name in ("key", "certificate", "s"))
    make = shlex.split("openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost")
    make += ["-addext", "subjectAltName=DNS:localhost", "-keyout", key, "-out", certificate]
    subprocess.run(make, check=True, capture_output=True)
    with socket.socket(socket.AF_UNIX) as leftover:
        leftover.bind(path)
    flags = ("--uds", path, "--ssl-keyfile", key, "--ssl-certfile", certificate)
    with launch([*SERVE, bare_model, *BARE, *flags]) as server:
        server.wait_until_ready()
        trust = ssl.create_default_context(cafile=certificate)
        with httpx.Client(transport=httpx.HTTPTransport(uds=path, verify=trust)) as client:
            body = {"prompt": [5], "max_tokens": 1, "logprobs": 0, "logit_bias": {"7": 100}}
            reply = client.post("https://localhost/v1/completions", json=body, timeout=120).json()
            body = {"prompt": [5], "max_tokens": 50, "ignore_eos": True, "stream": True}
            stream = client.post("https://localhost/v1/completions", json=body, timeout=120).text
        assert events(stream)[-1]["choices"][0]["finish_reason"] == "length"
        assert reply["choices"][0]["logprobs"]["tokens"] == ["token_id:7"]
        assert "Pass another --uds" in failure(bare_model, "--uds", path)
    assert not Path(path).exists()
