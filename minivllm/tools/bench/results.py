"""The file that a benchmark saves: vLLM's keys, and the version of the format."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from minivllm.output_file import OutputFile

# Increment when a key is removed or changes its meaning, but not for a new key.
FORMAT_VERSION = 1
_SIGNATURE = rb'\A\{"format_version": \d+, "'
# Appending overwrites nothing, so a vLLM result file, recognized by its keys, is accepted too.
_APPENDABLE = _SIGNATURE + rb'|\A\{.*"completed": '


class ResultFile:
    """Created before the benchmark runs, so that a bad path fails early."""

    def __init__(
        self, path: str | Path, flag: str, *, append: bool = False, is_default_name: bool = False
    ) -> None:
        signature = _APPENDABLE if append else None if is_default_name else _SIGNATURE
        self.output = OutputFile(path, flag, signature, make_folder=True)
        self._append = append

    def save(self, result: dict[str, Any]) -> None:
        """One line of strict JSON, so that appended results make a JSON Lines file."""
        line = json.dumps({"format_version": FORMAT_VERSION, **result}, allow_nan=False).encode()
        if self._append:
            self.output.append_line(line)
        else:
            self.output.write(line + b"\n")
        print(f"Saved the result in {self.output.path}")
