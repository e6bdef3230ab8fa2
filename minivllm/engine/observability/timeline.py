"""Timeline: `--trace`, which writes steps and requests in the JSON trace format of Perfetto.

Each write ends with the closing bracket, which the next one overwrites. So the file is valid
JSON at any time, even after a kill. It holds no prompt or output.
"""

from __future__ import annotations

import bisect
import contextlib
import json
import logging
import os
import time
import weakref
from collections.abc import Iterator
from typing import Any

from minivllm.engine.output_processor import Choice, IterationStats
from minivllm.output_file import OutputFile
from minivllm.protocol.core import EngineCoreOutputs
from minivllm.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

_Event = dict[str, Any]
_END = b"\n]\n"
_SIGNATURE = rb'\A\[\n\{"ph": "M", "name": "process_name", "pid": 1048576,'
_REQUESTS = 2**20  # the trace's pid for requests. A replica's pid is its rank plus one.


class Timeline:
    """With no path, it writes nothing."""

    def __init__(self, path: str | None) -> None:
        self._path, self._origin = path, time.monotonic()
        self._ranks: set[int] = set()
        self._lanes: list[tuple[int, int]] = []  # sorted lanes: (time when free, thread id)
        self._size, self._is_on = 0, path is not None
        if path is None:
            return
        output = trace_file(path)
        file = output.open()  # the file is locked, so that two engines cannot share one trace
        self._fd, self._close = file.fileno(), weakref.finalize(self, file.close)
        with output.explain_errors():
            os.ftruncate(self._fd, 0)
            self._append("[\n" + json.dumps(_title("process", "Requests", _REQUESTS)))

    def close(self) -> None:
        """End the trace, and release its file to the next engine."""
        self._is_on = False
        if self._path is not None:
            self._close()

    def record(self, step: EngineCoreOutputs | None, stats: IterationStats, rank: int = 0) -> None:
        if not self._is_on:
            return
        events = list(self._of_step(step, stats, rank + 1)) if step else []
        for choice in stats.finished:
            events += self._of_choice(choice)
        try:
            self._append("".join(f",\n{json.dumps(e, separators=(',', ':'))}" for e in events))
        except OSError as error:
            self._is_on = False
            logger.warning("The trace ends here. Cannot write %s: %s.", self._path, error.strerror)
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, self._size)
                self._append("")

    def _append(self, text: str) -> None:
        data, done = text.encode() + _END, 0
        while done < len(data):
            done += os.pwrite(self._fd, data[done:], self._size + done)
        self._size += len(data) - len(_END)

    def _of_step(
        self, step: EngineCoreOutputs, stats: IterationStats, pid: int
    ) -> Iterator[_Event]:
        if pid not in self._ranks:
            self._ranks.add(pid)
            yield _title("process", f"Engine {pid - 1}", pid)
            yield _title("thread", "Steps", pid)
        state, end = step.stats, self._microseconds(step.timestamp)
        if state.num_step_tokens or (step.outputs and step.duration):
            counts = {
                "computed_tokens": state.num_step_tokens,
                "new_tokens": stats.num_generation_tokens,
                "draft_tokens": sum(length for length, _ in state.drafts),
                "preemptions": state.num_preemptions,
            }
            start = self._microseconds(step.timestamp - step.duration)
            yield _slice(f"{state.num_step_tokens} tokens", start, end, pid, pid) | {"args": counts}
        for name, values in (
            ("Sequences", {"running": state.num_running, "waiting": state.num_waiting}),
            ("KV cache", {"% in use": round(100 * state.kv_cache_usage, 2)}),
        ):
            yield {"ph": "C", "name": name, "ts": end, "pid": pid, "args": values}

    def _of_choice(self, choice: Choice) -> Iterator[_Event]:
        """Choices that overlap in time get separate lanes. A free lane is reused."""
        start, end = self._microseconds(choice.queued_ts), self._microseconds(choice.finished_ts)
        start = min(start, end)  # the caller may have given the time of arrival
        if index := bisect.bisect(self._lanes, (start, 0)):
            _, lane = self._lanes.pop(index - 1)
        else:
            lane = _REQUESTS + 1 + len(self._lanes)
            yield _title("thread", f"Lane {lane - _REQUESTS}", _REQUESTS, lane)
        bisect.insort(self._lanes, (end, lane))

        facts = {"finish_reason": choice.finish_reason, "new_tokens": len(choice.token_ids)}
        if choice.index == 0:
            facts["prompt_tokens"] = len(choice.request.prompt_token_ids)
        name = str(choice.request_id)[:256].encode(errors="replace").decode()
        yield _slice(name, start, end, _REQUESTS, lane) | {"args": facts}
        if choice.first_token_ts:
            times = (choice.scheduled_ts, choice.first_token_ts, choice.last_token_ts)
            for phase, stamp in zip(("queued", "prefill", "decode"), times, strict=True):
                if (until := min(end, self._microseconds(stamp))) > start:
                    yield _slice(phase, start, until, _REQUESTS, lane)
                    start = until

    def _microseconds(self, timestamp: float) -> int:
        return max(0, round(1e6 * (timestamp - self._origin)))


def trace_file(path: str) -> OutputFile:
    """Checks the path and writes nothing, so a dry run leaves the last trace alone."""
    output = OutputFile(path, "--trace", _SIGNATURE)
    if output.is_stream:
        raise ConfigError(f"Cannot write --trace {path}: it is no regular file. Name one.")
    return output


def _slice(name: str, start: int, end: int, pid: int, tid: int) -> _Event:
    return {"ph": "X", "name": name, "ts": start, "dur": end - start, "pid": pid, "tid": tid}


def _title(kind: str, name: str, pid: int, tid: int | None = None) -> _Event:
    event = {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid or pid}
    return event | {"args": {"name": name}}
