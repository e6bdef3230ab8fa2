"""Picks the benchmark that `minivllm bench` runs."""

from __future__ import annotations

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


def main(argv: Sequence[str]) -> int:
    """Return the exit status. Bad input raises ConfigError, which the caller prints."""
    kind, *flags = argv or ["--help"]
    if kind == "serve":
        from minivllm.tools.bench import serve

        return serve.main(flags)
    if kind == "sweep":
        from minivllm.tools.bench import sweep

        return sweep.main(flags)
    if kind in ("latency", "throughput"):
        from minivllm.tools.bench import offline

        return offline.latency(flags) if kind == "latency" else offline.throughput(flags)
    if kind in ("-h", "--help"):
        print(_HELP)
        return 0
    raise ConfigError(
        f"There is no benchmark {kind!r}. Choose latency, throughput, serve or sweep."
    )
