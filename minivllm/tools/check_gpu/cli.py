"""The command: runs each stage in its own process, and saves the results as they arrive.

A kernel that crashes or hangs then fails only one stage. This process never imports torch.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from minivllm.config.options.flags import parse_options
from minivllm.config.options.option import option
from minivllm.protocol.errors import ConfigError
from minivllm.tools.check_gpu.plan import STAGES
from minivllm.tools.check_gpu.report import REHEARSAL, Report, Row, report_file

_DEFAULT_SECONDS, _LONG_SECONDS = 300, 900  # for each stage
_LOG_CHARACTERS = 8000
_RUN_STAGE = "import sys; from minivllm.tools.check_gpu.stage import run; run(*sys.argv[1:])"


@dataclass
class CheckGpuArgs:
    stages: list[str] | None = option(
        None,
        f"Any of {', '.join(STAGES)}. card always runs. Default: all but tiles and sanitizer, "
        "and generations only with --rehearse.",
    )
    long: bool = option(False, "Run wider sweeps, and by default every stage.")
    rehearse: bool = option(False, "Use a simulated GPU and tiny shapes. This measures no GPU.")
    time_limit: float | None = option(
        None,
        f"Seconds for all stages together. Default: {_DEFAULT_SECONDS} for each stage, or "
        f"{_LONG_SECONDS} with --long or --rehearse.",
        minimum=1,
    )
    output_json: str | None = option(None, "The result file. Default: check-gpu-DATE-TIME.json.")


def main(argv: Sequence[str]) -> int:
    """Return the exit status. Bad input raises ConfigError, which the caller prints."""
    about = "Check and measure this machine's GPU, offline and on random weights."
    (args,) = parse_options("check-gpu", argv, {"": CheckGpuArgs}, about)
    if not math.isfinite(args.time_limit or 0):
        raise ConfigError(f"--time-limit must be a number of seconds, got {args.time_limit}.")
    if args.long and args.rehearse:
        raise ConfigError("A simulated GPU has no long plan. Leave out --long or --rehearse.")
    names = _chosen_stages(args)
    report = Report("rehearsal" if args.rehearse else "long" if args.long else "default")
    output = report_file(args.output_json)
    report.save(output)
    if args.rehearse:
        print(REHEARSAL, file=sys.stderr)
    seconds: float = _LONG_SECONDS if args.long or args.rehearse else _DEFAULT_SECONDS
    deadline = time.monotonic() + (args.time_limit or 0)
    # A stage has its own session, so it would outlive a closed terminal. nohup is left alone.
    stops = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, signal.default_int_handler) for number in stops}
    try:
        for index, name in enumerate(names):
            if args.time_limit:
                seconds = _share_of_time(names[index:]) * (deadline - time.monotonic())
            for row in _run_stage(name, report, seconds):
                print(f"{name}: {row.name}: {row.status}", file=sys.stderr)
                report.rows.append(row)
                report.save(output)
            if "device" not in report.facts:
                break
        else:
            report.is_complete = True
    except KeyboardInterrupt:
        return 130
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        report.save(output)
        print(f"\n{report.table()}")
        print(f"Saved to {output.path}")
    return 0 if report.has_passed else 1


def _chosen_stages(args: CheckGpuArgs) -> list[str]:
    if args.stages is None:
        usual = {name: entry.is_default or args.long for name, entry in STAGES.items()}
        usual["generations"] = args.rehearse
        return [name for name in STAGES if usual[name]]
    asked = {name.strip().lower() for word in args.stages for name in word.split(",")}
    if unknown := sorted(asked - STAGES.keys()):
        raise ConfigError(f"There is no stage {unknown[0]!r}. Choose from {', '.join(STAGES)}.")
    return [name for name in STAGES if name in asked or name == "card"]


def _share_of_time(names: list[str]) -> float:
    """The first stage's share of what is left. A slow one may use half of the later stages'."""
    if names[0] == "card":  # without it no other can run
        return 1.0
    own, *later = (STAGES[name] for name in names)
    # The stages of a missing library end at once.
    weights = (s.weight for s in later if not s.package or importlib.util.find_spec(s.package))
    return own.weight / (own.weight + sum(weights) / 2)


def _run_stage(name: str, report: Report, seconds: float) -> Iterator[Row]:
    """Yield each row as it arrives, and a failed row if the process crashes or times out."""
    command = [sys.executable, "-X", "faulthandler", "-c", _RUN_STAGE]  # a crash logs its stack
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": "0"}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    if report.plan == "rehearsal":
        environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    if name == "sanitizer":
        if report.plan == "rehearsal" or not shutil.which("compute-sanitizer"):
            note = "needs a GPU, and the CUDA toolkit's compute-sanitizer on the PATH"
            yield Row(name, "memory errors", "skip", note=note)
            return
        command[:0] = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no"]
        # Without the caching allocator, compute-sanitizer knows the bounds of each tensor.
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

    started, running = time.monotonic(), "start-up"
    with tempfile.TemporaryDirectory(prefix="minivllm-check-gpu-") as folder:
        rows_path, log_path = Path(folder, "rows"), Path(folder, "log")
        rows_path.touch()
        command += [name, report.plan, folder, json.dumps(report.facts)]
        with _process(command, environment, log_path) as process, rows_path.open() as rows:
            status, is_late, unread = None, False, ""
            while status is None and not is_late:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    status = process.wait(0.1)
                is_late = time.monotonic() - started > seconds
                *lines, unread = (unread + rows.read()).split("\n")
                for row in (Row(**json.loads(line)) for line in lines):
                    running = row.name if row.status == "running" else f"after {row.name}"
                    if row.status != "running":
                        yield row
        log = log_path.read_text(errors="replace")[-_LOG_CHARACTERS:]
    report.stages[name] = {"seconds": round(time.monotonic() - started, 1), "log": log}
    if status is None:
        limit = max(_LONG_SECONDS, round(2 * seconds))
        remedy = f"If it was only slow, run it alone: --stages {name} --time-limit {limit}"
        yield Row(name, running, "fail", note=f"Stopped after {seconds:.0f} s. {remedy}")
    elif status:
        last_line = log.strip().rpartition("\n")[2][:200]
        yield Row(name, running, "fail", note=f"The process ended with {status}. {last_line}")


@contextlib.contextmanager
def _process(
    command: list[str], environment: dict[str, str], log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a new process group, so that the stage's compiler subprocesses are killed with it."""
    with log.open("wb") as out:
        process = subprocess.Popen(
            command, cwd=log.parent, env=environment, stdout=out, stderr=out, start_new_session=True
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a hung driver can block the exit
            process.wait(5)
