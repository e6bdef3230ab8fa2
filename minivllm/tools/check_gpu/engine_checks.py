"""The stage `engine`: compares whole models with transformers, in every execution mode."""

from __future__ import annotations

from typing import Any

from minivllm.tools.check_gpu.checkpoint import Checkpoint
from minivllm.tools.check_gpu.report import Row
from minivllm.tools.check_gpu.stage import Failure, StageContext


def check_engine(stage: StageContext) -> None:
    qwen = Checkpoint(stage, stage.plan.qwen)
    modes: dict[str, dict[str, Any]] = {
        "eager": {"enforce_eager": True},
        "full graphs": {},
        "piecewise graphs": {"cudagraph_mode": "PIECEWISE"},
        "--cpu-offload-gb": {"cpu_offload_gb": qwen.layer_bytes / 2**31},
    }
    for name, options in modes.items():
        with stage.row(f"Qwen3 matches transformers: {name}") as row:
            qwen.check(row, **options)
    for backend in stage.backends()[1:]:
        check_backend(stage, qwen, backend)
    with stage.row("Llama matches transformers") as row:
        Checkpoint(stage, stage.plan.llama).check(row)

    with stage.row("no step waits for the device"):
        check_no_sync(qwen)
    with stage.row("--batch-invariant: the same bits in graphs, eager and alone"):
        check_invariance(qwen)
    with stage.row("Qwen3 matches transformers: torch.compile") as row:  # slowest check last
        qwen.check(row, optimization_level=2)


def check_backend(stage: StageContext, qwen: Checkpoint, backend: str) -> None:
    with stage.row(f"{backend}: Qwen3 matches transformers, and no step waits") as row:
        check_in_graphs(row, qwen, attention_backend=backend)


def check_in_graphs(row: Row, model: Checkpoint, **options: Any) -> None:
    """One run that must both match transformers and never wait for the device."""
    with model.start(**options) as engine, engine.runner.gpu.forbid_syncs():
        if not engine.runner.graphs:
            raise Failure("The engine captured no graphs.")
        answers = engine.generate(model.requests())
    model.compare(row, answers)


def check_no_sync(model: Checkpoint) -> None:
    sampling = {"top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2, "logit_bias": {5: 1.0}}
    with model.start() as engine, engine.runner.gpu.forbid_syncs():
        engine.generate(model.requests(0, **sampling))


def check_invariance(model: Checkpoint) -> None:
    """Graphs must equal eager only in this mode: cuBLAS's rounding depends on the padded size."""
    with model.start(batch_invariant=True) as engine:
        requests = model.requests()
        together = engine.generate(requests)
        if engine.generate(requests[1:2]) != together[1:2]:
            raise Failure("A request gets other bits alone than in a batch.")
        engine.runner.graphs = None
        if engine.generate(requests) != together:
            raise Failure("Eager steps give other bits than graphs.")
