"""Server processes for the benchmarks, on a free loopback port."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.worker import ROOT, BenchmarkError, end_of_log

SERVE = (sys.executable, "-m", "minivllm", "serve")
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TINY = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}


@dataclass
class Server:
    process: psutil.Popen
    port: int
    log: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def processes(self) -> list[psutil.Process]:
        """The API process, and then the core."""
        return [self.process, *self.process.children(recursive=True)]

    def ask(self, path: str, body: Any = None) -> tuple[int, bytes]:
        """A GET, or with a body a POST. Returns the status and the reply."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 300)) as link:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            link.request(method, path, data, {"Content-Type": "application/json"})
            reply = link.getresponse()
            return reply.status, reply.read()

    def metric(self, name: str) -> float:
        lines = self.ask("/metrics")[1].decode().splitlines()
        (value,) = (line.split()[-1] for line in lines if line.startswith(f"vllm:{name}{{"))
        return float(value)


@contextlib.contextmanager
def running(command: Sequence[Any]) -> Iterator[Server]:
    """Run `COMMAND --port PORT` until the block ends. The block begins when /health answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [str(word) for word in (*command, "--port", port)]
    environment = {k: v for k, v in os.environ.items() if not k.endswith("VLLM_API_KEY")}
    with (
        tempfile.NamedTemporaryFile(suffix=".log") as log,
        psutil.Popen(words, cwd=ROOT, env=environment, stdout=log, stderr=log) as process,
    ):
        server = Server(process, port, Path(log.name))
        try:
            while not _is_healthy(server):
                if process.poll() is not None:
                    raise BenchmarkError(f"The server did not start. {end_of_log(server.log)}")
                time.sleep(0.02)
            yield server
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
                try:
                    process.wait(60)
                except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
                    process.kill()


def running_on_cpu(
    checkpoint: Path, precision: str, flags: Sequence[str]
) -> contextlib.AbstractContextManager[Server]:
    """`minivllm serve` on the C++ kernels, with weights in bf16, int8 or int4."""
    command = [*SERVE, checkpoint, "--host", "127.0.0.1", "--dtype", "bfloat16"]
    command += ["--device", "cpu", "--attention-backend", "cpu"]
    if precision != "bf16":
        command += ["--quantization", precision]
    return running([*command, *flags])


@contextlib.contextmanager
def tiny_model() -> Iterator[list[str]]:
    """The arguments that serve a tiny Llama with random weights and a real tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_TINY))
        yield [folder, "--load-format", "dummy", "--tokenizer", TOKENIZER, "--num-threads", "1"]


def _is_healthy(server: Server) -> bool:
    try:
        return server.ask("/health")[0] == 200
    except OSError:
        return False
