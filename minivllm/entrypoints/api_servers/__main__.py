"""Where an API server starts. It frees the hub, which writes to its stdin, before it imports."""

import sys

from minivllm import children

if __name__ == "__main__":
    children.leave_signals_to_parent()
    start = sys.stdin.buffer.read()

    from minivllm.entrypoints.api_servers.child import main

    main(start)
