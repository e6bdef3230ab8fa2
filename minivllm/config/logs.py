"""Sets up minivllm's logger. Every process calls this."""

from __future__ import annotations

import logging
import sys
from typing import Any

from minivllm.config.options.option import from_environment
from minivllm.protocol.errors import ConfigError


def configure_logging() -> None:
    """Send the `minivllm` logger to stderr, unless the application has set logging up itself."""
    root = logging.getLogger("minivllm")
    if name := from_environment("LOGGING_LEVEL"):
        level = logging.getLevelName(name.upper())
        if not isinstance(level, int):
            raise ConfigError(
                f"MINIVLLM_LOGGING_LEVEL must be DEBUG, INFO, WARNING or ERROR, got {name!r}."
            )
        root.setLevel(level)
    if root.hasHandlers():
        return
    handler = _StderrHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s", "%m-%d %X"))
    root.addHandler(handler)
    root.propagate = False  # a later logging.basicConfig() would double every line
    if root.level == logging.NOTSET:
        root.setLevel(logging.INFO)


class _StderrHandler(logging.StreamHandler):
    """Looks sys.stderr up for each line, as notebooks and test runners replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream: Any = sys.stderr
        super().emit(record)
