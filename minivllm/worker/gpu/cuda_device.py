"""CudaDevice: every call that the GPU runner makes to CUDA. See also simulated_device.py."""

from __future__ import annotations

import contextlib
import gc
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from minivllm.kernels.gpu import GpuSpec
from minivllm.protocol.errors import WorkerDiedError

_SPIN_SECONDS = 0.05  # a longer wait sleeps between looks, for a 64th of its length so far


class CudaDevice:
    """Steps run in order on the current stream. Only capture uses another."""

    is_simulated = False

    @staticmethod
    def is_available() -> bool:
        return torch.version.cuda is not None and torch.cuda.is_available()  # ROCm is not supported

    def __init__(self, timeout: float = math.inf) -> None:
        """A step that takes over `timeout` seconds counts as hung."""
        self._timeout = timeout
        self.device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.device)
        self.spec = GpuSpec(
            name=properties.name,
            capability=10 * properties.major + properties.minor,
            num_sms=properties.multi_processor_count,
            shared_memory=properties.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        )
        # All captures share one stream, since each stream gets its own cuBLAS workspace.
        self._capture_stream = torch.cuda.Stream(self.device)
        self._graph: torch.cuda.CUDAGraph | None = None  # the graph being captured

    def selected(self) -> contextlib.AbstractContextManager[object]:
        """Kernels launch on the current device, which the caller's thread may have changed."""
        return torch.cuda.device(self.device.index)

    # Memory

    def memory_bytes(self) -> tuple[int, int]:
        """The total and the free memory, after emptying torch's cache."""
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        return total, free

    def bytes_outside_torch(self) -> int:
        """What the driver, NCCL, other libraries and other programs have taken."""
        total, free = self.memory_bytes()
        return total - free - torch.cuda.memory_reserved(self.device)

    def dry_run(self, run: Callable[[], object]) -> int:
        """Run warm-up or profiling work. Returns its peak memory in bytes."""
        self.memory_bytes()
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_allocated(self.device)
        run()
        (event := torch.cuda.Event()).record()
        self._wait_for(event, 10 * self._timeout)  # another rank may still compile its kernels
        return torch.cuda.max_memory_allocated(self.device) - before

    # Copies

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Pinned host memory. torch reuses a freed buffer only after its copies have run."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy to or from pinned memory."""
        target.copy_(source, non_blocking=True)

    def record_event(self) -> Callable[[], None]:
        """Calling the result waits for the work queued so far, and not for any queued later."""
        event = torch.cuda.Event()
        event.record()
        return lambda: self._wait_for(event, self._timeout)

    def start_timer(self) -> Callable[[], Callable[[], float]]:
        """Times the work that is queued until the result is called. That result waits for it."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()

        def read() -> float:
            self._wait_for(end, self._timeout)
            return start.elapsed_time(end) / 1000

        def stop() -> Callable[[], float]:
            end.record()
            return read

        return stop

    def _wait_for(self, event: torch.cuda.Event, timeout: float) -> None:
        """CUDA's own wait has no time limit, and spins, which a watchdog would take for work."""
        started = time.monotonic()
        while not event.query():
            if (waited := time.monotonic() - started) > timeout:
                raise WorkerDiedError(
                    f"The GPU finished no step in {timeout:g} s (--gpu-timeout-seconds). A "
                    "kernel or a collective hangs: check the GPUs, their links and the driver."
                )
            if waited < _SPIN_SECONDS:
                os.sched_yield()  # this also lets other Python threads run
            else:
                time.sleep(waited / 64)

    @contextlib.contextmanager
    def forbid_syncs(self) -> Iterator[None]:
        """For checks: whatever waits for the device raises, except waiting for an event."""
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    # Graphs

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Wraps all captures and their warm-up, which gives cuBLAS a workspace for this stream.

        The default stream cannot be captured. Garbage collection is off, since destroying an
        older graph would invalidate the capture.
        """
        gc.collect()
        self.memory_bytes()
        self._pool = torch.cuda.graph_pool_handle()  # a memory pool cannot outlive its graphs
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with torch.cuda.stream(self._capture_stream):
                try:
                    yield
                finally:
                    if self._graph is not None:  # end a failed capture, but raise the first error
                        with contextlib.suppress(RuntimeError):
                            self.end_graph()
        finally:
            if was_collecting:
                gc.enable()
        self.memory_bytes()  # free the warm-up's cached memory, which no other stream could use

    def begin_graph(self) -> None:
        """All graphs share one pool, so a replay overwrites whatever another one allocated."""
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def end_graph(self) -> Callable[[], None]:
        """Calling the result queues the work since `begin_graph`, which has not run yet."""
        graph, self._graph = self._graph, None
        assert graph is not None
        graph.capture_end()
        return graph.replay
