"""Library: a kernel library behind a flag, and the rows that would justify making it a default."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol
from unittest import mock

from minivllm.kernels.reference import Kernels
from minivllm.tools.check_gpu.checkpoint import Checkpoint
from minivllm.tools.check_gpu.engine_checks import check_in_graphs
from minivllm.tools.check_gpu.report import Row
from minivllm.tools.check_gpu.stage import Failure, Skip, StageContext


class Layer(Protocol):
    """Weights and inputs from a fixed seed, so that two sets of kernels get the same ones."""

    def launch(self, size: Any) -> object: ...
    def check(self, row: Row, size: Any) -> None: ...
    def measure(self, row: Row, size: Any) -> None: ...


@dataclass(frozen=True)
class Library:
    option: str  # the field of EngineArgs that chooses it
    value: str
    entry: str  # the library's function that we call, by its dotted name
    # Our constants that keep small steps on Triton, each with a value that lifts that limit.
    thresholds: dict[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"--{self.option.replace('_', '-')} {self.value}"

    @property
    def options(self) -> dict[str, Any]:
        return {self.option: self.value}

    def loads(self, stage: StageContext) -> bool:
        return stage.loads(str(self), **self.options)

    def sweep(
        self, stage: StageContext, build: Callable[[Kernels], Layer], sizes: dict[str, Any]
    ) -> None:
        """A row for each size, by its name: the library is checked, and timed beside Triton."""
        layers = None
        for name, size in sizes.items():
            with stage.row(f"{self}: {name}") as row:
                layers = layers or (build(stage.kernels(**self.options)), build(stage.kernels()))
                self._compare(row, *layers, size)

    def _compare(self, row: Row, layer: Layer, on_triton: Layer, size: Any) -> None:
        """The library also runs below its threshold, which shows whether that is well placed."""
        with self._counted() as calls:
            layer.launch(size)
        is_chosen, error, baseline = bool(calls), Row("", ""), Row("", "")
        lifted = contextlib.nullcontext() if is_chosen else self._without_thresholds()
        with lifted, self._counted() as calls:
            layer.launch(size)
            if not calls:
                raise Skip("the flag leaves this to Triton")
            layer.check(error, size)
            layer.measure(row, size)
        on_triton.measure(baseline, size)
        row.beside(baseline, "Triton")
        row.note += "" if is_chosen else ", below the flag's threshold"
        row.details |= {
            "triton_microseconds": baseline.details["microseconds"],
            "percent_of_tolerance": error.value,
            "is_chosen": is_chosen,
        }

    def check_model(self, stage: StageContext, name: str, build: Callable[[], Checkpoint]) -> None:
        with stage.row(f"{self}: {name} matches transformers, and no step waits") as row:
            checkpoint = build()
            # Without thresholds, the library also runs in the smallest graphs.
            with self._without_thresholds(), self._counted() as calls:
                check_in_graphs(row, checkpoint, **self.options)
            if not calls:
                raise Failure("The engine never called the library.")

    @contextlib.contextmanager
    def _without_thresholds(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, value in self.thresholds.items():
                stack.enter_context(mock.patch(f"minivllm.kernels.triton.{name}", value))
            yield

    @contextlib.contextmanager
    def _counted(self) -> Iterator[list[None]]:
        """Without a call to the library, a row would compare Triton with itself."""
        path, _, name = self.entry.rpartition(".")
        module = importlib.import_module(path)
        real, calls = getattr(module, name), list[None]()

        @functools.wraps(real)
        def counted(*args: Any, **kwargs: Any) -> Any:
            calls.append(None)
            return real(*args, **kwargs)

        with mock.patch.object(module, name, counted):
            yield calls
