"""The stage `card`: versions, and the peak bandwidth and FLOP/s that later stages compare to."""

from __future__ import annotations

import importlib.metadata
import platform
import subprocess
from pathlib import Path

import torch

from minivllm.tools.check_gpu.stage import StageContext

_PACKAGES: tuple[str, ...] = ("torch", "triton", "transformers", "cuda-bindings")
_PACKAGES += ("flashinfer-python", "fla-core", "humming-kernels")
_ROOT = Path(__file__).parents[3]  # of the repository, if minivllm runs from one


def measure_ceilings(stage: StageContext) -> None:
    gpu = None
    with stage.row("device") as row:
        gpu = stage.new_gpu()
        total, free = gpu.memory_bytes()
        versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
        versions["driver"] = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv")
        row.details = {
            "commit": _output("git", f"--git-dir={_ROOT / '.git'}", "rev-parse", "--short", "HEAD"),
            "device": gpu.spec.name,
            "capability": gpu.spec.capability,
            "num_sms": gpu.spec.num_sms,
            "memory_bytes": total,
            "free_bytes": free,
            "versions": versions | {name: _version(name) for name in _PACKAGES},
        }
        memory = f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
        row.note = f"{gpu.spec.name}, sm_{gpu.spec.capability}, {memory}, torch {torch.__version__}"
    if gpu is None:
        return

    with stage.row("memory bandwidth") as row:
        source = torch.randn(stage.plan.copy_bytes // 4, device=gpu.device)
        target = torch.empty_like(source)
        # Take the best of three ops. A copy or negation moves each byte twice: read and write.
        rate = source.nbytes * max(
            2 / stage.seconds(lambda: target.copy_(source)),
            2 / stage.seconds(lambda: torch.neg(source, out=target)),
            1 / stage.seconds(source.sum),
        )
        row.value, row.unit, row.details = rate / 1e9, "GB/s", {"bytes_per_second": rate}

    with stage.row("bf16 matrix product") as row:
        size = stage.plan.matmul_size
        a, b = torch.randn(2, size, size, dtype=torch.bfloat16, device=gpu.device)
        rate = 2 * size**3 / stage.seconds(lambda: a @ b.T)
        row.value, row.unit, row.details = rate / 1e12, "TFLOP/s", {"flops_per_second": rate}


def _output(*command: str) -> str | None:
    """The last line that a program prints, or None if it is missing or fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip().rpartition("\n")[2]


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
