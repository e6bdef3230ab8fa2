"""Where an API server starts. It frees the hub, which writes to its stdin, before it imports."""

import sys

from minivllm.ipc import children

if __name__ == "__main__":
    children.leave_signals_to_parent()
    start = sys.stdin.buffer.read()

    from minivllm.server.multiprocess.child import main

    main(start)
