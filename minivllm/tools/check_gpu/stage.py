"""Runs one stage of check-gpu. Its checks get a StageContext, for the GPU and for reporting."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import json
import math
import pkgutil
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from minivllm.config import EngineArgs, VllmConfig
from minivllm.config.logs import configure_logging
from minivllm.kernels.gpu import GpuSpec
from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import AttentionSpec
from minivllm.protocol.errors import ConfigError
from minivllm.tools.check_gpu.plan import PLANS, STAGES
from minivllm.tools.check_gpu.report import Row
from minivllm.worker.gpu.cuda_device import CudaDevice
from minivllm.worker.gpu.simulated_device import SimulatedDevice
from minivllm.worker.kernel_libraries import with_libraries
from minivllm.worker.selection import gpu_kernels

# attention backend -> KV block size
BLOCK_SIZES = {"triton": 16, "cuda": 16, "flash_attn": 256, "flashinfer": 16}


class Skip(Exception):
    """A check cannot run here, for the reason given."""


class Failure(Exception):
    """A check found a wrong result."""


class StageContext:
    def __init__(self, name: str, plan: str, folder: Path, facts: dict[str, Any]) -> None:
        self.name, self.plan, self.folder = name, PLANS[plan], folder
        self.is_simulated = plan == "rehearsal"
        self.simulated_spec: GpuSpec | None = None  # the generation to simulate, if not the default
        self.facts = facts  # the GPU's properties, as the first stage measured them

    @contextlib.contextmanager
    def row(self, name: str, target: str | None = None) -> Iterator[Row]:
        """Wraps one check, which passes unless it raises. The stage goes on either way."""
        row = Row(self.name, name, target=target)
        self._report(row)
        try:
            yield row
            row.status = "pass"
        except Skip as reason:
            row.status, row.note = "skip", str(reason)
        except Exception as error:
            kind = "" if isinstance(error, Failure | ConfigError) else f"{type(error).__name__}: "
            row.status, row.note = "fail", kind + str(error).strip().partition("\n")[0][:300]
            row.details["traceback"] = traceback.format_exc()
        if row.value is not None and not math.isfinite(row.value):  # JSON has no NaN or infinity
            row.status, row.value = "fail", None
        self._report(row)

    def _report(self, row: Row) -> None:
        with (self.folder / "rows").open("a") as rows:
            print(json.dumps(dataclasses.asdict(row)), file=rows)

    def share(self, ceiling: str, rate: float) -> float | None:
        return rate / self.facts[ceiling] if ceiling in self.facts else None

    # The device

    def new_gpu(self) -> CudaDevice:
        if self.is_simulated:
            return (
                SimulatedDevice(self.simulated_spec) if self.simulated_spec else SimulatedDevice()
            )
        if not CudaDevice.is_available():
            raise Failure(
                f"torch {torch.__version__} finds no CUDA device. Check the driver and the build "
                "of torch, or pass --rehearse to try this command on the CPU."
            )
        return CudaDevice()

    def need_memory(self, size: float) -> None:
        if size > (free := self.new_gpu().memory_bytes()[1]):
            raise Skip(f"needs {size / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB is free")

    def has_packages(self, *names: str) -> bool:
        """Whether these packages import. If one does not, a skipped row says so."""
        with self.row("packages") as row:
            for name in names:
                try:
                    importlib.import_module(name)
                except ImportError as error:
                    raise Skip(f"needs the package {name}, which is missing") from error
        return row.status == "pass"

    def seconds(self, run: Callable[[], object]) -> float:
        """The median time of `run` on the device. It is replayed from a graph, without Python."""
        gpu = self.new_gpu()  # a new GPU object has its own memory pool, freed with the graph
        with gpu.capturing():
            run()
            gpu.begin_graph()
            run()
            replay = gpu.end_graph()

        def clock(repeats: int) -> float:
            started = time.perf_counter()
            for _ in range(repeats):
                replay()
            gpu.record_event()()
            return (time.perf_counter() - started) / repeats

        first = clock(1)
        if not self.plan.timed_seconds:
            return first
        repeats = math.ceil(self.plan.timed_seconds / clock(1))
        return statistics.median(clock(repeats) for _ in range(5))

    # Models and kernels

    def config(self, model: dict[str, Any] | Path, **options: Any) -> VllmConfig:
        """The engine's config for a checkpoint, or for random weights with `model` as config."""
        if isinstance(model, dict):
            fields, model = model, Path(tempfile.mkdtemp(dir=self.folder))
            (model / "config.json").write_text(json.dumps(fields))
            options["load_format"] = "dummy"
        backend = options.setdefault("attention_backend", "triton")
        defaults: dict[str, Any] = {"dtype": "bfloat16", "block_size": BLOCK_SIZES[backend]}
        args = EngineArgs(str(model), skip_tokenizer_init=True, **defaults | options)
        return args.create_engine_config()

    def kernels(self, backend: str = "triton", **options: Any) -> Kernels:
        config = self.config(self.plan.llama, attention_backend=backend, **options)
        return with_libraries(gpu_kernels(config, self.new_gpu()), config)

    def loads(self, name: str, backend: str = "triton", **options: Any) -> bool:
        """Whether these kernels can run here. If not, a skipped row gives the reason and remedy."""
        with self.row(f"{name}: loads") as row:
            try:
                spec = attention_spec(self.plan.llama)
                self.kernels(backend, **options).check_attention(spec, BLOCK_SIZES[backend])
            except ConfigError as refusal:
                raise Skip(str(refusal).partition("\n")[0]) from refusal
        return row.status == "pass"

    def backends(self) -> list[str]:
        """The attention backends that can run here. FlashInfer has stages of its own."""
        return ["triton", *(name for name in ("cuda", "flash_attn") if self.loads(name, name))]


def attention_spec(model: dict[str, Any]) -> AttentionSpec:
    heads = model["num_attention_heads"], model["num_key_value_heads"]
    return AttentionSpec(*heads, model["head_dim"], scale=model["head_dim"] ** -0.5)


def run(name: str, plan: str, folder: str, facts: str) -> None:
    configure_logging()
    torch.manual_seed(0)
    run_checks = pkgutil.resolve_name(f"{__package__}.{STAGES[name].function}")
    run_checks(StageContext(name, plan, Path(folder), json.loads(facts)))
