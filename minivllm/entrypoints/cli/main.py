"""Picks the subcommand, and turns errors that are the user's to mend into one message."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Sequence

from minivllm.protocol.errors import ConfigError, EngineDeadError, RequestError
from minivllm.version import __version__

_HELP = """\
usage: minivllm COMMAND [flags]

commands:
  serve MODEL    Serve a model over OpenAI's HTTP API.
  bench KIND     Measure latency, throughput, or a running server.
  check-gpu      Check and measure this machine's GPU, offline.

`minivllm COMMAND --help` lists a command's flags. `minivllm --version` gives the version."""

# vLLM's commands that we lack, and what to do instead.
_ABSENT = {
    "chat": "Use an OpenAI client against `minivllm serve`.",
    "complete": "Use an OpenAI client against `minivllm serve`.",
    "run-batch": "Use LLM.chat from Python, which takes a list of conversations.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `minivllm` command, and return its exit status."""
    command, *args = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        return _run(command, args)
    except (ConfigError, RequestError, EngineDeadError) as error:
        print(f"minivllm: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _run(command: str, args: list[str]) -> int:
    if command == "serve":
        from minivllm.entrypoints.cli import serve

        return serve.main(args)
    if command == "bench":
        from minivllm.bench import cli

        return cli.main(args)
    if command in ("check-gpu", "check_gpu"):
        from minivllm.check_gpu import cli as check_gpu

        return check_gpu.main(args)
    if command in ("-h", "--help", "help", "-v", "--version"):
        print(__version__ if command in ("-v", "--version") else _HELP)
        return 0
    if instead := _ABSENT.get(command.replace("_", "-")):
        raise ConfigError(f"minivllm does not support the command {command} yet. {instead}")
    close = difflib.get_close_matches(command, ["serve", "bench", "check-gpu"], n=1)
    hint = f"Did you mean {close[0]}?" if close else "The commands are serve, bench and check-gpu."
    raise ConfigError(f"Unknown command {command!r}. {hint}")
