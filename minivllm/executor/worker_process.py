"""The process of one worker. Its standard input is the lifeline, which first brings the ticket."""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import sys
import threading
from typing import NoReturn

from minivllm.executor.worker_loop import WorkerLoop
from minivllm.ipc import children
from minivllm.ipc.lifeline import arm, exit_with_parent, signal_on_close


def main(parent_pid: int) -> NoReturn:
    children.leave_signals_to_parent()
    faulthandler.enable()  # a native crash leaves its Python stack in the log
    ticket, lifeline = input(), os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    scheme, _, path = json.loads(ticket)["addresses"][0].partition("://")
    arguments = (os.path.dirname(path) if scheme == "ipc" else "", lifeline, parent_pid)
    threading.Thread(target=exit_with_parent, args=arguments, daemon=True).start()
    loop = WorkerLoop(ticket)
    # Until now, we had to stay awake to remove the sockets' directory.
    signal_on_close(lifeline, signal.SIGKILL)
    arm(lifeline, os.getpid())
    loop.run()


if __name__ == "__main__":
    main(int(sys.argv[1]))
