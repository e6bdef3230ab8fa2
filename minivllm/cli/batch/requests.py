"""Reads a batch file, a line at a time. An invalid line becomes a row with a `problem`."""

from __future__ import annotations

import hashlib
import io
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from minivllm.protocol.errors import ConfigError

_SHAPE = '{"custom_id": ..., "method": "POST", "url": "/v1/chat/completions", "body": {...}}'


@dataclass(frozen=True)
class Row:
    line: int  # line numbers start at 1
    digest: str  # a hash of the parsed request, so formatting and key order do not matter
    custom_id: Any = None
    url: str = ""
    body: bytes = b""
    problem: str | None = None


class RequestFile:
    """The rows of a batch file. It can be iterated more than once, even if it is a pipe."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            file = sys.stdin.buffer if path == "-" else open(os.path.expanduser(path), "rb")  # noqa: SIM115
            if not file.seekable():
                with file as pipe:
                    shutil.copyfileobj(pipe, copy := tempfile.TemporaryFile())  # noqa: SIM115
                (file := copy).seek(0)
        except OSError as error:
            raise ConfigError(f"Cannot read the batch file {path}: {error.strerror}.") from error
        encoding = json.detect_encoding(file.read(4))
        # In UTF-8, a bad byte spoils only its own line.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
        self._text: IO[str] = io.TextIOWrapper(file, encoding, errors)

    def __iter__(self) -> Iterator[Row]:
        self._text.seek(0)
        try:
            for line, text in enumerate(self._text, 1):
                # Files that were joined end to end have byte order marks inside.
                if text := text.strip().strip("\ufeff\x1a").strip():
                    yield _parse(line, text)
        except UnicodeError as error:
            raise ConfigError(f"{self.path} is not Unicode text. Save it as UTF-8.") from error

    def close(self) -> None:
        self._text.close()


def _parse(line: int, text: str) -> Row:
    fields = None
    try:
        text.encode()
        fields = json.loads(text)
        if (problem := _check(fields)) is None:
            asked = [fields["custom_id"], fields["url"], fields["body"]]
            body = json.dumps(fields["body"]).encode()
            return Row(line, digest(asked), fields["custom_id"], fields["url"], body)
    except UnicodeEncodeError:
        problem = "It is not UTF-8. Save the file as UTF-8, uncompressed."
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        problem = f"It is not valid JSON: {cause}. Write each request as one object on one line."
    except (ValueError, RecursionError):
        problem = "It has a number too long, or nesting too deep."
    custom_id = fields.get("custom_id") if isinstance(fields, dict) else None
    custom_id = custom_id if type(custom_id) in (str, int) else None
    return Row(line, digest(text), custom_id, problem=problem)


def _check(fields: Any) -> str | None:
    if not isinstance(fields, dict):
        return f"It must be one JSON object: {_SHAPE}."
    if missing := [key for key in ("custom_id", "url", "body") if fields.get(key) is None]:
        return f"It lacks {' and '.join(missing)}. A request is {_SHAPE}."
    if type(fields["custom_id"]) not in (str, int):
        return "custom_id must be a string."
    if str(fields.get("method") or "POST").upper() != "POST":
        return 'method must be "POST".'
    if not (isinstance(fields["url"], str) and fields["url"].startswith("/")):
        return 'url must be a route, such as "/v1/chat/completions".'
    if not isinstance(fields["body"], dict):
        return "body must be a JSON object."
    if fields["body"].get("stream") not in (None, False):
        return "A batch cannot stream. Leave stream out of the body."
    return None


def digest(value: Any) -> str:
    """A hash of a JSON value. Never change it: saved results hold these digests."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
