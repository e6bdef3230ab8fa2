"""Measure the peak memory of the server's core process after one short request. Linux only."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.compare import DEFAULT_MODEL, find_checkpoint
from benchmarks.worker import ROOT, BenchmarkError, end_of_log

MIB = 2**20


def report(model: str, flags: list[str]) -> None:
    checkpoint = find_checkpoint(model)
    weights = sum(file.stat().st_size for file in checkpoint.glob("*.safetensors"))
    script = "import torch; print(open('/proc/self/status').read())"
    idle_torch = _peak(subprocess.check_output([sys.executable, "-c", script], text=True))
    with _server_after_one_request(checkpoint, flags) as server:
        (core,) = [c for c in server.children() if "minivllm.engine.core_process" in c.cmdline()]
        core_peak, api_peak = (
            _peak(Path(f"/proc/{process.pid}/status").read_text()) for process in (core, server)
        )
    print(
        f"{model}, peak resident memory in MiB:\n\n"
        "| Weight files | Idle `import torch` | Core process | API process |\n"
        "| ---: | ---: | ---: | ---: |\n"
        f"| {weights / MIB:,.0f} | {idle_torch / MIB:,.0f} | {core_peak / MIB:,.0f} "
        f"| {api_peak / MIB:,.0f} |\n\n"
        f"The core takes {core_peak / (weights + idle_torch):.2f}× the weights and torch together."
    )


@contextlib.contextmanager
def _server_after_one_request(checkpoint: Path, flags: list[str]) -> Iterator[psutil.Process]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "minivllm", "serve", str(checkpoint), *flags]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    environment = {k: v for k, v in os.environ.items() if not k.endswith("VLLM_API_KEY")}
    body = {"prompt": "The capital of France is", "max_tokens": 16, "ignore_eos": True}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with (
        tempfile.NamedTemporaryFile(suffix=".log") as log,
        subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            while True:
                try:
                    opener.open(request, timeout=600).close()
                    break
                except OSError as error:
                    if server.poll() is not None or isinstance(error, urllib.error.HTTPError):
                        cause = f"{error}. {end_of_log(Path(log.name))}"
                        raise BenchmarkError(f"The server did not answer: {cause}") from error
                    time.sleep(0.2)
            yield psutil.Process(server.pid)
        finally:
            server.terminate()


def _peak(status: str) -> int:
    """The high-water mark of resident memory, in bytes, from a /proc/PID/status."""
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+) kB", status)[0])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.memory",
        description=__doc__,
        epilog="Other flags go to `minivllm serve`.",
        allow_abbrev=False,
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="default: %(default)s")
    args, flags = parser.parse_known_args(argv)
    try:
        report(args.model, flags)
    except BenchmarkError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
