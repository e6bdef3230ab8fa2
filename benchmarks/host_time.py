"""The host's time for a step that decodes or checks drafts: all that a GPU must hide.

    python -m benchmarks.host_time

It runs the engine and GPUModelRunner on a device and kernels that do nothing. So it counts our
Python, NumPy and torch calls, but neither the driver's work nor the launch of a kernel. Times
are the process's CPU time, and the engines take turns, so other programs disturb them little.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import logging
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
from minivllm.kernels.types import ForwardBatch, SamplingRows
from minivllm.protocol.sampling_params import RequestOutputKind
from minivllm.spec_decode.proposer import PENDING, Draft, Proposer
from minivllm.worker import host, worker
from minivllm.worker.gpu.model_runner import GPUModelRunner
from minivllm.worker.gpu.simulated_device import SimulatedDevice

STEPS_PER_ROUND = 16  # each request takes one new block in that time
LAYERS = 32  # of the model that checks drafts: piecewise graphs cost time in each
DRAFTS = 3
CHECKS = {
    "The GPU's drafts, rejected": "DeviceProposer",
    "The GPU's, accepted": "DeviceProposer",
    "The host's, accepted": "HostProposer",
}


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
    pads_mixed_steps = True
    num_accepted = 0

    def rotate_and_cache(self, q: Tensor, *_: Any) -> Tensor:  # type: ignore[override]
        return q

    paged_attention = rotate_and_cache  # type: ignore[assignment]

    def logits(self, x: Tensor, _: Any) -> Tensor:  # type: ignore[override]
        return torch.empty(len(x), VOCAB_SIZE)

    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        return torch.ones(len(logits), dtype=torch.int32)

    def count_accepted(self, accepted: Tensor, *_: Any) -> None:  # type: ignore[override]
        accepted.fill_(self.num_accepted)

    def skip_accepted(self, batch: ForwardBatch, *_: Any) -> Tensor:  # type: ignore[override]
        return torch.empty_like(batch.slots)


class DeviceProposer(Proposer):
    """Like a draft model or head whose passes cost nothing."""

    is_on_device = True

    def extend(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            draft.token_ids += [PENDING] * draft.room


class HostProposer(Proposer):
    """Its drafts are what FreeKernels samples, so all are accepted."""

    def extend(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            for _ in range(draft.room):
                draft.add(1)


def decoding_engine(
    model: str, load: Load, num_steps: int, num_accepted: int = 0, **options: Any
) -> LLMEngine:
    """An engine whose running requests are past their prompts, and stream their text."""
    length = load.context + num_steps + 2 * load.running + 64
    options.setdefault("max_num_seqs", load.running)
    args = EngineArgs(
        model,
        load_format="dummy",
        max_model_len=length,
        max_num_batched_tokens=8192,
        num_gpu_blocks_override=load.running * (length // 16 + 1),
        **options,
    )
    gpu = FreeDevice(memory=80 << 30)
    kernels = FreeKernels(gpu.device, torch.float32)
    kernels.num_accepted = num_accepted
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
    engine.step()  # this one was scheduled before any drafts were asked for
    return engine


def time_round(engine: LLMEngine, running: int) -> tuple[float, float]:
    """Microseconds per step: in EngineCore, and with the front end's outputs and text."""
    core, in_core = engine._core, 0.0

    def timed_step() -> Any:
        nonlocal in_core
        started = time.process_time()
        outputs = type(core).step(core)
        in_core += time.process_time() - started
        return outputs

    with mock.patch.object(core, "step", timed_step):
        started = time.process_time()
        for _ in range(STEPS_PER_ROUND):
            assert len(engine.step()) == running
        total = time.process_time() - started
    return 1e6 * in_core / STEPS_PER_ROUND, 1e6 * total / STEPS_PER_ROUND


def checking_engine(model: str, running: int, steps: int, kind: str, **graphs: Any) -> LLMEngine:
    """`kind` is one of CHECKS, or "decode"."""
    rows, drafts = running * (1 + DRAFTS), None
    if kind in CHECKS:
        fixed = {"method": "custom_class", "num_speculative_tokens": DRAFTS, "adaptive": False}
        drafts = fixed | {"model": f"benchmarks.host_time.{CHECKS[kind]}"}
    return decoding_engine(
        model,
        Load(running, 128, 0),
        (steps + 4) * (1 + DRAFTS),
        num_accepted=0 if "rejected" in kind else DRAFTS,
        max_num_seqs=rows,  # or the policy would limit the rows of a step
        hf_overrides={"num_hidden_layers": LAYERS},
        speculative_config=drafts,
        compilation_config={"cudagraph_capture_sizes": [running, rows]} | graphs,
    )


def time_in_turns(engines: list[tuple[LLMEngine, int]], rounds: int) -> np.ndarray:
    """[engines, 2, rounds]: what `time_round` gives for each engine and its running requests."""
    gc.freeze()  # or each engine's collections would walk the other engines
    times = [[time_round(*each) for each in engines] for _ in range(rounds)]
    gc.unfreeze()
    return np.array(times).transpose(1, 2, 0)


def _cell(times: np.ndarray) -> str:
    return f"{np.median(times):,.0f} ({times.min():,.0f})"


def print_checks(model: str, batches: list[int], rounds: int) -> None:
    print(f"\nEngineCore, with {LAYERS} layers. A check has {DRAFTS} drafts for each request.")
    print("\n| Running | Decode |", " | ".join(CHECKS), "|")
    print("|---:|---:|---:|---:|---:|")
    for running in batches:
        steps = rounds * STEPS_PER_ROUND
        engines = [checking_engine(model, running, steps, kind) for kind in ("decode", *CHECKS)]
        decode, *checks = time_in_turns([(engine, running) for engine in engines], rounds)[:, 0]
        cells = [f"{_cell(check)}, {np.median(check / decode):.2f}x" for check in checks]
        print("|", " | ".join([f"{running:,}", _cell(decode), *cells]), "|")


def print_decodes(model: str, loads: list[Load], rounds: int) -> None:
    steps = rounds * STEPS_PER_ROUND
    engines = [(decoding_engine(model, load, steps), load.running) for load in loads]
    print("\n| Running | Context | Waiting | EngineCore | With outputs and text |")
    print("|---:|---:|---:|---:|---:|")
    for load, times in zip(loads, time_in_turns(engines, rounds), strict=True):
        print("|", " | ".join([*(f"{number:,}" for number in load), *map(_cell, times)]), "|")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--running", type=int, nargs="*", default=[32, 256])
    parser.add_argument("--checking", type=int, nargs="*", default=[1, 8, 32])
    parser.add_argument("--long-context", type=int, default=16384)
    parser.add_argument("--waiting", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args(argv)
    cases = ((128, 0), (args.long_context, 0), (128, args.waiting))
    loads = [Load(running, *case) for running in args.running for case in cases]
    print(f"{host.processor_name()}. Microseconds per step: median (best) of {args.rounds} rounds.")
    with tempfile.TemporaryDirectory() as folder:
        model = write_free_model(Path(folder), window=None)
        if loads:
            print_decodes(model, loads, args.rounds)
        if args.checking:
            print_checks(model, args.checking, args.rounds)


if __name__ == "__main__":
    logging.disable(logging.INFO)
    main()
