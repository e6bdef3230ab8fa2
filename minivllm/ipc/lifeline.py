"""How a child process ends with its parent, however the parent dies.

The lifeline is a pair of sockets on which nothing is sent. The system closes a dead process's end.
"""

from __future__ import annotations

import fcntl
import os
import select
import shutil
import signal
from typing import NoReturn


def signal_on_close(lifeline: int, number: signal.Signals) -> None:
    """Choose what Linux sends to the group that `arm` names, when the other end closes.

    This reaches a child that is stopped, or hangs with the GIL held. Unlike PR_SET_PDEATHSIG, it
    does not fire when only the thread that started the child ends.
    """
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, number)


def arm(lifeline: int, group: int) -> None:
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)


def exit_with_parent(directory: str, lifeline: int, parent_pid: int) -> NoReturn:
    """For a thread of the child. A fork of the parent would keep the lifeline open."""
    poller = select.poll()
    poller.register(lifeline, select.POLLIN)
    while os.getppid() == parent_pid and not poller.poll(2000):
        pass
    shutil.rmtree(directory, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)  # with its own children
    os._exit(1)
