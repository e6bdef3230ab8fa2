"""Measure the peak memory of the server's core process after one short request. Linux only."""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.compare import DEFAULT_MODEL, PRECISIONS, find_checkpoint
from benchmarks.report import markdown
from benchmarks.servers import running_on_cpu
from benchmarks.worker import BenchmarkError, exit_status

MIB = 2**20


def table(checkpoint: Path, precisions: Sequence[str], flags: Sequence[str] = ()) -> str:
    files = checkpoint.glob("*.safetensors") if checkpoint.is_dir() else [checkpoint]
    weights = sum(file.stat().st_size for file in files) / MIB
    script = "import torch; print(open('/proc/self/status').read())"
    torch = _peak(subprocess.check_output([sys.executable, "-c", script], text=True))
    rows = [["Weights", "Core", "Core less torch", "Core / (files + torch)", "API process"]]
    for precision in precisions:
        core, api = _peaks_after_one_request(checkpoint, precision, flags)
        ratio = core / (weights + torch)
        rows.append(
            [precision, f"{core:,.0f}", f"{core - torch:,.0f}", f"{ratio:.2f}×", f"{api:,.0f}"]
        )
    return (
        f"Peak resident memory in MiB. The weight files take {weights:,.0f}, "
        f"and an idle `import torch` {torch:,.0f}.\n\n{markdown(rows)}"
    )


def _peaks_after_one_request(checkpoint: Path, precision: str, flags: Sequence[str]) -> list[float]:
    body = {"prompt": "The capital of France is", "max_tokens": 16, "ignore_eos": True}
    with running_on_cpu(checkpoint, precision, flags) as server:
        reply = server.post("/v1/completions", body)
        if reply.status_code != 200:
            raise BenchmarkError(f"The request failed with HTTP {reply.status_code}: {reply.text}")
        api, *children = server.processes()
        (core,) = [
            child
            for child in children
            if "minivllm.engine.supervision.core_process" in child.cmdline()
        ]
        return [_peak(Path(f"/proc/{process.pid}/status").read_text()) for process in (core, api)]


def _peak(status: str) -> float:
    """The high-water mark of resident memory, in MiB, from a /proc/PID/status."""
    return int(re.findall(r"VmHWM:\s+(\d+) kB", status)[0]) / 1024


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.memory",
        description=__doc__,
        epilog="Other flags go to `minivllm serve`.",
        allow_abbrev=False,
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="default: %(default)s")
    parser.add_argument(
        "--precisions",
        nargs="+",
        choices=PRECISIONS,
        default=PRECISIONS,
        help="bf16 leaves a quantized model as it is",
    )
    args, flags = parser.parse_known_args(argv)
    return exit_status(lambda: print(table(find_checkpoint(args.model), args.precisions, flags)))


if __name__ == "__main__":
    sys.exit(main())
