"""What our child processes share: the core, workers, API servers and trials of grammars.

Each is a fresh interpreter, so the caller needs no `__main__` guard and no fork is involved. Each
leads a process group, which is out of reach of the terminal's Ctrl-C and ends as one.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from typing import Any

Child = subprocess.Popen[bytes]
_MAX_TEMP_PATH = 70  # bytes. The whole path of a socket must fit in about 100.
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def start(
    module: str, *arguments: object, env: Mapping[str, str] | None = None, **options: Any
) -> Child:
    """It imports what we would, and not what lies in the working directory."""
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, "PYTHONSAFEPATH": "1", **(env or {})},
        start_new_session=True,
        **options,
    )


def leave_signals_to_parent() -> None:
    """For the child to call. At a drain, systemd sends SIGTERM to every process."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def signal_group(child: Child, number: int) -> None:
    if child.returncode is None:  # until it is waited for, its id cannot be another's
        with contextlib.suppress(ProcessLookupError, PermissionError):  # a group of zombies
            os.killpg(child.pid, number)


def end(child: Child) -> None:
    """With its own children. Returns once it is gone."""
    signal_group(child, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver
        child.wait(30)


def describe_exit(code: int) -> tuple[str, bool]:
    """What became of it, and whether that came from outside, so that no request is to blame."""
    if code >= 0:
        return f"exited with status {code}. The log above may say why.", False
    what = f"was killed by signal {-code} ({signal.strsignal(-code)})."
    if -code == signal.SIGKILL:
        what += (
            " If the system ran out of memory, lower --kv-cache-memory-bytes or use a "
            "smaller model."
        )
    return what, -code in _OUTSIDE_SIGNALS


def socket_folder(cleanup: contextlib.ExitStack) -> str:
    """A new one that only this user can enter."""
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH
    folder = tempfile.mkdtemp(prefix="minivllm-", dir=None if is_short else "/tmp")
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    return folder
