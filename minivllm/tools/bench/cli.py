"""Picks the benchmark that `minivllm bench` runs."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence

from minivllm.protocol.errors import ConfigError

_HELP = """\
usage: minivllm bench KIND [flags]

kinds:
  latency       Time one batch in this process, repeatedly.
  throughput    Time many prompts in this process, all given at once.
  serve         Load-test a running OpenAI-compatible server.
  sweep         Find the highest request rate at which a server meets a latency goal.

`minivllm bench KIND --help` lists a kind's flags."""

_KINDS = {
    "latency": "offline:latency",
    "throughput": "offline:throughput",
    "serve": "serve:main",
    "sweep": "sweep:main",
}


def main(argv: Sequence[str]) -> int:
    """Return the exit status. Bad input raises ConfigError, which the caller prints."""
    kind, *flags = argv or ["--help"]
    if kind in _KINDS:
        return pkgutil.resolve_name(f"{__package__}.{_KINDS[kind]}")(flags)
    if kind in ("-h", "--help"):
        print(_HELP)
        return 0
    raise ConfigError(f"There is no benchmark {kind!r}. Choose from {', '.join(_KINDS)}.")
