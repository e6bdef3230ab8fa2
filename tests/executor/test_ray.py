"""Real Ray clusters. The head has one CPU, and the other node one CPU and two make-believe GPUs."""

import contextlib
import os
import secrets
import shutil
import socket
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from huggingface_hub import hf_hub_download

from benchmarks.servers import SERVE, free_port, wait_for
from minivllm import LLM, SamplingParams
from tests import ROOT
from tests.executor.hosts import Host, make_hosts

pytestmark = pytest.mark.full
pytest.importorskip("ray")

FLAGS = ("--distributed-executor-backend", "ray", "--dtype", "float32", "--max-model-len", 512)
PROMPT = "Once upon a time, in a village by the sea,"


@dataclass
class Cluster:
    head: Host
    node: Host
    env: dict[str, str]
    head_only: Path  # a folder that the other node sees as empty
    node_path: Path  # first on the other node's PYTHONPATH


@contextlib.contextmanager
def ray_env():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        yield {
            "RAY_TMPDIR": folder,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # see ray_node.py
        }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    head_only, node_path = tmp_path_factory.mktemp("head-only"), tmp_path_factory.mktemp("path")
    with ray_env() as env, make_hosts(2) as (head, node), contextlib.ExitStack() as nodes:
        port = free_port()
        address = f"{head.address}:{port}"

        def start(host, *flags, prefix=(), path=()):
            command = [*prefix, sys.executable, "-um", "tests.executor.ray_node", host.address]
            command += ["--num-cpus=1", f"--object-store-memory={80 << 20}", *flags]
            command += ["--min-worker-port=0", "--max-worker-port=0"]
            command += ["--dashboard-agent-listen-port=0"]
            path = os.pathsep.join(map(str, [*path, ROOT]))
            started = nodes.enter_context(host.launch(command, env=env | {"PYTHONPATH": path}))
            started.wait_until_ready("Ray runtime started")

        start(head, "--head", f"--port={port}", "--include-dashboard=false", "--num-gpus=0")
        hide = ("unshare", "-m", "sh", "-c", f'mount -t tmpfs none {head_only} && exec "$@"', "-")
        hide = hide if node.is_isolated else ()
        start(node, f"--address={address}", "--num-gpus=2", prefix=hide, path=[node_path])
        yield Cluster(head, node, env | {"RAY_ADDRESS": address}, head_only, node_path)


@contextlib.contextmanager
def serving(host, env, model, *flags):
    with host.entered():  # where Ray holds ports of its own
        port = free_port()
    command = [*SERVE, model, "--port", port, "--served-model-name", "m", *FLAGS, *flags]
    with host.launch(command, port, env) as server, host.entered():
        server.wait_until_ready()
        yield server


def refusal(cluster, model, *flags, **env):
    command = [*SERVE, model, "--port", 0, *FLAGS, *flags]
    result = cluster.head.run(command, cluster.env | env)
    assert result.returncode == 1, result.stderr
    wait_until_nothing_is_left(cluster)
    return result.stderr.strip().splitlines()[-1]


def running(host, word):
    found = []
    for process in host.processes():
        with contextlib.suppress(psutil.Error):
            found += [process] * (word in " ".join(process.cmdline()))
    return found


def workers(host):
    return running(host, "minivllm.executor.worker_process")


def wait_until_nothing_is_left(cluster):
    hosts = cluster.head, cluster.node
    wait_for(lambda: not any(workers(host) + running(host, "ray::RayW") for host in hosts))


def alone(model, length):
    """The text and the logprobs of one process."""
    llm = LLM(str(model), dtype="float32", max_model_len=512, device="cpu", num_threads=1)
    params = SamplingParams(temperature=0, max_tokens=length, logprobs=0, ignore_eos=True)
    [output] = llm.generate(PROMPT, params, use_tqdm=False)[0].outputs
    chosen = zip(output.token_ids, output.logprobs, strict=True)
    return output.text, pytest.approx([row[token].logprob for token, row in chosen], abs=1e-3)


def complete(server, length, midway=lambda: None):
    options = {"temperature": 0, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    text, logprobs = "", []
    for index, chunk in enumerate(
        server.client().completions.create(
            model="m", prompt=PROMPT, max_tokens=length, stream=True, **options
        )
    ):
        text += chunk.choices[0].text
        logprobs += chunk.choices[0].logprobs.token_logprobs if chunk.choices[0].logprobs else []
        if index == 1:
            midway()
    return text, logprobs


def test_stream_on_two_nodes_matches_one_process_and_outlives_a_worker(cluster, smollm):
    expected = alone(smollm, 200)  # which also fetches the files
    folder = Path(hf_hub_download(smollm, "config.json")).parent
    with serving(cluster.head, cluster.env, folder, "-pp", 2, "--device", "cpu") as server:
        [first], [victim] = workers(cluster.head), workers(cluster.node)

        assert complete(server, 200, midway=victim.kill) == expected

        assert server.metric("engine_core_restarts_total") == 1
        where = f" (on {cluster.node.address})" if cluster.node.is_isolated else ""
        assert f"Worker 1{where} was killed by signal 9" in server.log
        assert not first.is_running()
        assert len(workers(cluster.head)) == len(workers(cluster.node)) == 1
    wait_until_nothing_is_left(cluster)


def test_tensor_parallel_group_spans_nodes_and_ends_with_a_killed_server(cluster, tiny_llama):
    with serving(cluster.head, cluster.env, tiny_llama, "-tp", 2, "--device", "cpu") as server:
        assert len(workers(cluster.head)) == len(workers(cluster.node)) == 1
        assert complete(server, 20) == alone(tiny_llama, 20)
        server.process.kill()
        wait_until_nothing_is_left(cluster)


def test_replicas_each_get_a_gpu_though_the_driver_has_none(cluster, tiny_llama):
    with serving(cluster.head, cluster.env, tiny_llama, "-dp", 2) as server:
        cards = [worker.environ()["CUDA_VISIBLE_DEVICES"] for worker in workers(cluster.node)]
        assert (workers(cluster.head), sorted(cards)) == ([], ["0", "1"])
        assert complete(server, 20) == alone(tiny_llama, 20)
    wait_until_nothing_is_left(cluster)


def test_size_beyond_the_cluster_is_refused_with_those_that_fit(cluster, tiny_llama):
    message = refusal(cluster, tiny_llama, "-tp", 2, "-pp", 2, "--device", "cpu")
    assert "4 workers need 4 CPUs, and the Ray cluster's nodes have 1 + 1." in message
    assert "-tp 2 -pp 1" in message


def test_node_without_the_model_is_named(cluster, tiny_llama):
    if not cluster.node.is_isolated:
        pytest.skip("namespaces need root and iproute2")
    folder = shutil.copytree(tiny_llama, cluster.head_only / "model")
    message = refusal(cluster, folder, "-pp", 2, "--device", "cpu")
    assert f"Worker 1 (on {cluster.node.address})" in message
    assert str(folder) in message


def test_node_without_minivllm_is_named(cluster, tiny_llama):
    shadow = cluster.node_path / "sitecustomize.py"
    shadow.write_text("import sys; sys.modules['minivllm'] = None")
    try:
        for idle in running(cluster.node, "ray::IDLE"):
            idle.kill()
        message = refusal(cluster, tiny_llama, "-pp", 2, "--device", "cpu")
    finally:
        shadow.unlink()
        for idle in running(cluster.node, "ray::IDLE"):
            idle.kill()
    assert f"Worker 1 (on {cluster.node.address}) did not start" in message
    assert "Each node needs minivllm" in message


def test_address_where_no_cluster_is_is_refused(cluster, tiny_llama):
    address = f"{cluster.head.address}:{free_port()}"
    message = refusal(cluster, tiny_llama, RAY_ADDRESS=address)
    assert f"Cannot join the Ray cluster at RAY_ADDRESS={address}" in message


def test_local_cluster_stays_on_loopback_and_ends_with_a_killed_server(tiny_llama):
    with ray_env() as env, make_hosts(1) as (host,):
        del env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # that is the engine's job
        with serving(host, env | {"RAY_ADDRESS": ""}, tiny_llama, "-tp", 2) as server:
            assert complete(server, 20) == alone(tiny_llama, 20)
            assert running(host, "raylet")
            assert not running(host, "dashboard.py")
            listening = {
                connection.laddr.ip.removeprefix("::ffff:")
                for process in host.processes()
                for connection in process.net_connections("tcp")
                if connection.status == psutil.CONN_LISTEN
            }
            assert listening == {socket.gethostbyname("localhost")}
            server.process.kill()
            wait_for(lambda: not host.processes())
