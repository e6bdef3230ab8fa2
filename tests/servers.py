"""Real server processes for tests, on free loopback ports."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import psutil

SERVE = (sys.executable, "-m", "minivllm", "serve")
READY = "  curl "  # the last line of the start-up log
GRPC_READY = " by gRPC on "


@dataclass
class Server:
    process: subprocess.Popen
    port: int | None
    log_path: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self) -> str:
        """Standard output and standard error so far."""
        return self.log_path.read_text(errors="replace")

    def client(self, api_key: str = "none") -> openai.OpenAI:
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0)

    def get(self, path: str, **kwargs) -> httpx.Response:
        return httpx.get(self.url + path, timeout=120, trust_env=False, **kwargs)

    def post(self, path: str, json=None, **kwargs) -> httpx.Response:
        return httpx.post(self.url + path, json=json, timeout=120, trust_env=False, **kwargs)

    def request(self, method: str, path: str, **kwargs) -> httpx.Response:
        return httpx.request(method, self.url + path, timeout=120, trust_env=False, **kwargs)

    def metric(self, name: str) -> float:
        """The sum of the samples called `vllm:<name>`."""
        lines = self.get("/metrics").text.splitlines()
        values = [float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{")]
        assert values, f"there is no metric {name}"
        return sum(values)

    def processes(self) -> list[psutil.Process]:
        """The server and all that it started, also those that outlived it."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                ours = process.environ().get("TEST_SERVER_LOG") == str(self.log_path)
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def wait_until_ready(self, sign: str = READY) -> None:
        wait_for(lambda: sign in self.log or self.process.poll() is not None, timeout=300)
        assert self.process.poll() is None, f"the server did not start:\n{self.log}"


@contextlib.contextmanager
def serve(model, *flags, env: dict[str, str] | None = None, wait: bool = True) -> Iterator[Server]:
    """Run `minivllm serve MODEL FLAGS...` until the block ends."""
    port = free_port()
    address = () if "--uds" in flags else ("--port", port)
    with launch([*SERVE, model, *address, *flags], port, env) as server:
        if wait:
            server.wait_until_ready()
        yield server


@contextlib.contextmanager
def launch(
    command: Sequence, port: int | None = None, env: dict[str, str] | None = None
) -> Iterator[Server]:
    """Start any server command without waiting for it, and end it when the block ends."""
    inherited = {k: v for k, v in os.environ.items() if not k.endswith("VLLM_API_KEY")}
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdout=log,
            stderr=log,
            env=inherited | {"TEST_SERVER_LOG": log.name} | (env or {}),
            start_new_session=True,  # so that a test can send Ctrl-C to the whole group
        )
        try:
            yield Server(process, port, Path(log.name))
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition: Callable[[], object], timeout: float = 60) -> None:
    """The timeout only turns a hang into a failure."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
