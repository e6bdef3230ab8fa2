"""The file that a benchmark saves: vLLM's keys, and the version of the format."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from minivllm.protocol.errors import ConfigError

# Rises when a key goes or changes its meaning. New keys leave it as it is.
FORMAT_VERSION = 1


class ResultFile:
    """Made before the benchmark runs, so that a bad path costs no run."""

    def __init__(self, path: str | Path, append: bool = False) -> None:
        self.path, self.append = Path(path).expanduser(), append
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.path.is_dir():
                raise self._error("it is a folder")
            if not os.access(self.path if self.path.exists() else self.path.parent, os.W_OK):
                raise self._error("it may not be written")
        except OSError as error:
            raise self._error(f"{error.strerror}: {error.filename}") from error

    def save(self, result: dict[str, Any]) -> None:
        """One line of strict JSON, so that appended results make a JSON Lines file."""
        line = json.dumps({"format_version": FORMAT_VERSION, **result}, allow_nan=False)
        try:
            # vLLM ends its files without a line break.
            is_open = self.append and self.path.exists() and self.path.read_bytes()[-1:].strip()
            with self.path.open("a" if self.append else "w") as file:
                file.write(f"\n{line}\n" if is_open else f"{line}\n")
        except OSError as error:
            raise self._error(error.strerror) from error
        print(f"Saved the result in {self.path}")

    def _error(self, cause: str | None) -> ConfigError:
        return ConfigError(f"Cannot save the result in {self.path}: {cause}. Choose another path.")
