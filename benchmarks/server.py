"""`minivllm serve` as a child process, on a free loopback port."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.worker import ROOT, BenchmarkError, end_of_log

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def running_server(
    checkpoint: Path, precision: str, flags: Sequence[str]
) -> Iterator[tuple[str, int]]:
    """Yields the healthy server's address and process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "minivllm", "serve", str(checkpoint), "--device", "cpu"]
    command += ["--dtype", "bfloat16", *flags, "--host", "127.0.0.1", "--port", str(port)]
    if precision != "bf16":
        command += ["--quantization", precision]
    environment = {k: v for k, v in os.environ.items() if not k.endswith("VLLM_API_KEY")}
    with (
        tempfile.NamedTemporaryFile(suffix=".log") as log,
        subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            while not _is_healthy(url):
                if server.poll() is not None:
                    raise BenchmarkError(f"The server did not start. {end_of_log(Path(log.name))}")
                time.sleep(0.1)
            yield url, server.pid
        finally:
            server.terminate()


def _is_healthy(url: str) -> bool:
    try:
        DIRECT.open(f"{url}/health", timeout=10).close()
    except OSError:
        return False
    return True
