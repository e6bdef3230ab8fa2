"""The entry point of every child process: runs `main(payload, lifeline)` of the module named."""

import faulthandler
import importlib
import signal
import sys

from minivllm.ipc.lifeline import Lifeline

if __name__ == "__main__":
    # The parent decides when a child stops. At a drain, systemd sends SIGTERM to every process.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    faulthandler.enable()  # a native crash leaves its Python stack in the log
    module, lifeline_fd, parent_pid, folder = sys.argv[1:]
    lifeline = Lifeline(int(lifeline_fd), int(parent_pid), folder)
    payload = sys.stdin.buffer.read()  # read stdin before the slow imports, as the parent may block
    importlib.import_module(module).main(payload, lifeline)
