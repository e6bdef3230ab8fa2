"""The host's time for one decode step: all that a GPU must hide to stay busy.

    python -m benchmarks.host_time

It runs the engine and GPUModelRunner on a device and kernels that do nothing. So it counts our
Python, NumPy and torch calls, but neither the driver's work nor the launch of a kernel.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from benchmarks.free_model import VOCAB_SIZE, write_free_model
from minivllm import EngineArgs, LLMEngine, SamplingParams
from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import SamplingRows
from minivllm.protocol.sampling_params import RequestOutputKind
from minivllm.worker import host, worker
from minivllm.worker.gpu.model_runner import GPUModelRunner
from minivllm.worker.gpu.simulated_device import SimulatedDevice

STEPS_PER_ROUND = 16  # each request takes one new block in that time


class Load(NamedTuple):
    running: int
    context: int
    waiting: int


class FreeDevice(SimulatedDevice):
    """Copies happen at once, and a graph replays nothing."""

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def record_event(self) -> Callable[[], None]:
        return lambda: None

    def dry_run(self, run: Callable[[], object]) -> int:
        run()
        return 0

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        yield

    def begin_graph(self) -> None:
        pass

    def end_graph(self) -> Callable[[], None]:
        return lambda: None


class FreeKernels(Kernels):
    def rotate_and_cache(self, q: Tensor, *_: Any) -> Tensor:  # type: ignore[override]
        return q

    paged_attention = rotate_and_cache  # type: ignore[assignment]

    def logits(self, x: Tensor, _: Any) -> Tensor:  # type: ignore[override]
        return torch.empty(len(x), VOCAB_SIZE)

    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        return torch.ones(len(logits), dtype=torch.int32)


def decoding_engine(model: str, load: Load, num_steps: int) -> LLMEngine:
    """An engine whose running requests are past their prompts, and stream their text."""
    length = load.context + num_steps + 2 * load.running + 64
    args = EngineArgs(
        model,
        load_format="dummy",
        max_model_len=length,
        max_num_seqs=load.running,
        max_num_batched_tokens=8192,
        num_gpu_blocks_override=load.running * (length // 16 + 1),
    )
    gpu = FreeDevice(memory=80 << 30)
    kernels = FreeKernels(gpu.device, torch.float32)
    with mock.patch.object(worker, "create_runner", lambda c: GPUModelRunner(c, kernels, gpu)):
        engine = LLMEngine(args.create_engine_config())
    params = SamplingParams(max_tokens=None, output_kind=RequestOutputKind.DELTA)
    rng = np.random.default_rng(0)
    for index in range(load.running + load.waiting):
        # Unequal lengths, so that in every load some request takes a new block in every step.
        size = (load.context if index < load.running else 1) + index % 16
        prompt = rng.integers(VOCAB_SIZE, size=size)
        engine.add_request(str(index), {"prompt_token_ids": prompt.tolist()}, params)
    while len(engine.step()) < load.running:
        pass
    return engine


def time_round(engine: LLMEngine, running: int) -> tuple[float, float]:
    """Microseconds per step: in EngineCore, and with the front end's outputs and text."""
    core, in_core = engine._core, 0.0

    def timed_step() -> Any:
        nonlocal in_core
        started = time.perf_counter()
        outputs = type(core).step(core)
        in_core += time.perf_counter() - started
        return outputs

    with mock.patch.object(core, "step", timed_step):
        started = time.perf_counter()
        for _ in range(STEPS_PER_ROUND):
            assert len(engine.step()) == running
        total = time.perf_counter() - started
    return 1e6 * in_core / STEPS_PER_ROUND, 1e6 * total / STEPS_PER_ROUND


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--running", type=int, nargs="+", default=[32, 256])
    parser.add_argument("--long-context", type=int, default=16384)
    parser.add_argument("--waiting", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args(argv)
    cases = ((128, 0), (args.long_context, 0), (128, args.waiting))
    loads = [Load(running, *case) for running in args.running for case in cases]
    with tempfile.TemporaryDirectory() as folder:
        model = write_free_model(Path(folder), window=None)
        engines = [decoding_engine(model, load, args.rounds * STEPS_PER_ROUND) for load in loads]
    gc.freeze()  # or each engine's collections would walk the other engines
    rounds = [
        [time_round(engine, load.running) for engine, load in zip(engines, loads, strict=True)]
        for _ in range(args.rounds)
    ]
    gc.unfreeze()
    print(f"{host.processor_name()}. Microseconds per step: median (best) of {args.rounds} rounds.")
    print("\n| Running | Context | Waiting | EngineCore | With outputs and text |")
    print("|---:|---:|---:|---:|---:|")
    for load, times in zip(loads, zip(*rounds, strict=True), strict=True):
        cells = [f"{statistics.median(t):,.0f} ({min(t):,.0f})" for t in zip(*times, strict=True)]
        print("|", " | ".join([*(f"{number:,}" for number in load), *cells]), "|")


if __name__ == "__main__":
    logging.disable(logging.INFO)
    main()
