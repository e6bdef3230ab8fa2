"""The file that a benchmark saves: vLLM's keys, and the version of the format."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from minivllm.output_file import OutputFile

# Rises when a key goes or changes its meaning. New keys leave it as it is.
FORMAT_VERSION = 1
_OURS = rb'\A\{"format_version": \d+, "'
# Appending loses nothing, so it also takes a file of vLLM's results, which it knows by their keys.
_APPENDABLE = _OURS + rb'|\A\{.*"completed": '


class ResultFile:
    """Made before the benchmark runs, so that a bad path costs no run."""

    def __init__(
        self, path: str | Path, flag: str, *, append: bool = False, is_default_name: bool = False
    ) -> None:
        signature = _APPENDABLE if append else None if is_default_name else _OURS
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
