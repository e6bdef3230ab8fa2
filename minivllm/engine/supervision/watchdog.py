"""Watchdog: tells a frozen core from a slow one, by the processor time that it uses.

A heartbeat could not. Sent by a thread, it goes on while the engine's loop hangs, and sent by the
loop, it pauses for every long step.
"""

from __future__ import annotations

import contextlib

import psutil

from minivllm.config.async_engine_args import AsyncConfig
from minivllm.engine.supervision.core_client import Fault

_BUSY_SHARE = 0.01  # of one processor. A process that only waits stays far below it.


class Watchdog:
    """Call `check` every `interval` seconds while the core has work.

    It counts those calls and reads no clock, so a pause of our own is not held against the core.
    """

    def __init__(self, pid: int | None, config: AsyncConfig, interval: float | None = None) -> None:
        self._is_local = pid is not None  # a core on another machine is watched there
        self._process = psutil.Process(pid)
        # Then the core rightly sleeps while they work, and watches them itself.
        self._has_workers = config.parallel_config.distributed_executor_backend != "uni"
        self._freeze_timeout = config.core_freeze_timeout
        self._step_timeout = config.core_step_timeout
        self.interval = interval or min(1.0, self._freeze_timeout / 4, self._step_timeout / 4)
        self._cpu_seconds = 0.0
        self.note_progress()

    def note_progress(self) -> None:
        self._silent = self._still = -self.interval  # the next check ends only part of an interval

    def check(self, *, is_loading: bool = False) -> Fault | None:
        self._silent += self.interval
        self._still += self.interval
        if self._silent <= 0 or not self._is_local:  # a healthy core gets no further than this
            return None
        try:
            status = self._process.status()
            if status in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP) or self._has_computed():
                self._still = 0  # it works, or waits for its turn to
        except (psutil.Error, OSError):  # it has exited, or we are out of descriptors
            return None
        is_stopped = status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        # Loading may take any time, and may wait long for a download.
        option = "step" if (is_loading or self._has_workers) and not is_stopped else "freeze"
        if self._still >= (self._step_timeout if option == "step" else self._freeze_timeout):
            did = "was stopped" if is_stopped else "did nothing"
            message = f"EngineCore {did} for {self._still:g} s (--core-{option}-timeout)."
            return Fault("frozen", message, from_outside=is_stopped)
        if self._silent >= self._step_timeout and not is_loading:
            message = f"EngineCore finished no step in {self._silent:g} s (--core-step-timeout)."
            return Fault("frozen", message, from_outside=is_stopped)
        return None

    def _has_computed(self) -> bool:
        """Its children count too: it may be waiting for a worker or a compiler."""
        before, self._cpu_seconds = self._cpu_seconds, 0.0
        for process in (self._process, *self._process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                self._cpu_seconds += sum(process.cpu_times()[:4])
        return self._cpu_seconds - before > _BUSY_SHARE * self.interval
