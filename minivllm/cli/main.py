"""Picks the subcommand, and turns errors that the user can fix into one-line messages."""

from __future__ import annotations

import difflib
import os
import pkgutil
import sys
from collections.abc import Sequence

from minivllm.protocol.errors import ConfigError, EngineDeadError, RequestError
from minivllm.version import __version__

_HELP = """\
usage: minivllm COMMAND [flags]

commands:
  serve MODEL    Serve a model over OpenAI's HTTP API.
  router         Route requests to prefill and decode instances.
  chat           Chat with the model of a running server.
  complete       Have text continued by the model of a running server.
  run-batch      Answer a file of requests in OpenAI's batch format.
  verify MODEL   Compare a checkpoint's answers here and in transformers.
  bench KIND     Measure latency, throughput, or a running server.
  check-gpu      Check and measure this machine's GPU, offline.

`minivllm COMMAND --help` lists a command's flags. `minivllm --version` gives the version."""

# Each command's module is imported only when the command runs.
_COMMANDS = {
    "serve": "cli.serve:main",
    "router": "server.pd_router:main",
    "chat": "cli.interactive:chat",
    "complete": "cli.interactive:complete",
    "run-batch": "cli.run_batch:main",
    "verify": "tools.verify.cli:main",
    "bench": "tools.bench.cli:main",
    "check-gpu": "tools.check_gpu.cli:main",
}


def main(argv: Sequence[str] | None = None, **serve_defaults: object) -> int:
    """Run the `minivllm` command, and return its exit status."""
    command, *args = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if path := _COMMANDS.get(command.replace("_", "-")):
            return pkgutil.resolve_name(f"minivllm.{path}")(args, **serve_defaults)
        if command in ("-h", "--help", "help", "-v", "--version"):
            print(__version__ if command in ("-v", "--version") else _HELP)
            return 0
        close = difflib.get_close_matches(command, _COMMANDS, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The commands are {', '.join(_COMMANDS)}."
        raise ConfigError(f"Unknown command {command!r}. {hint}")
    except (ConfigError, RequestError, EngineDeadError) as error:
        print(f"minivllm: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the program that reads stdout, such as head, has exited
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
