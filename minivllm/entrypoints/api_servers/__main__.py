"""Where an API server starts. It frees the hub, which writes to its stdin, before it imports."""

import signal
import sys

if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # systemd signals us too; the hub decides
        signal.signal(number, signal.SIG_IGN)
    start = sys.stdin.buffer.read()

    from minivllm.entrypoints.api_servers.child import main

    main(start)
