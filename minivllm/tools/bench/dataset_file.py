"""Reads a dataset file: JSON Lines or one JSON array, in any Unicode encoding."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from minivllm.config.options.flag_file import read_text
from minivllm.protocol.errors import ConfigError

_T = TypeVar("_T")
# Concatenated files may have byte order marks between records.
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")


def read_records(path: str, convert: Callable[[dict[str, Any]], _T]) -> list[_T]:
    """Apply `convert` to each JSON object. Its ValueError is reported with the line number."""
    text = read_text(path, "--dataset-path").replace("\r\n", "\n").replace("\r", "\n")
    decoder, records = json.JSONDecoder(), []

    def skip_gap(start: int) -> int:
        gap = _BETWEEN_RECORDS.match(text, start)
        return gap.end() if gap else start

    def refusal(at: int, cause: object) -> ConfigError:
        line = text.count("\n", 0, min(at, len(text.rstrip()))) + 1
        return ConfigError(f"{path}, line {line}: {cause}")

    position, end = skip_gap(0), len(text)
    if text.startswith("[", position):
        position, end = skip_gap(position + 1), len(text.rstrip()) - 1
        if text[end] != "]":
            raise refusal(end, "the array does not end with ]. Is the file cut short?")
    while position < end:
        try:
            record, after = decoder.raw_decode(text, position)
            if not isinstance(record, dict):
                raise ValueError(f"expected a JSON object, got {json.dumps(record)[:40]}.")
            records.append(convert(record))
        except json.JSONDecodeError as error:
            cause = f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
            raise refusal(error.pos, f"{cause} Give one object a line, or an array.") from error
        except (ValueError, RecursionError) as error:
            raise refusal(position, error) from error
        position = skip_gap(after)
    if not records:
        raise ConfigError(f"The dataset {path} is empty. Give a file with at least one record.")
    return records


def field_of(record: Any, key: str, kind: type[_T]) -> _T:
    """A record's value for `key`, or a ValueError that says what is there instead."""
    if not isinstance(record, dict) or key not in record:
        found = json.dumps(list(record) if isinstance(record, dict) else record)[:80]
        raise ValueError(f'expected the key "{key}", found {found}. Is --dataset-name right?')
    value = record[key]
    if kind is int and re.fullmatch(r"[0-9]+(\.0+)?", str(value)):
        value = int(str(value).partition(".")[0])  # tables export 5 as 5.0 or "5"
    if type(value) is not kind:
        wanted = {"str": "a string", "int": "an integer", "list": "a list"}[kind.__name__]
        raise ValueError(f'"{key}" must be {wanted}, got {json.dumps(value)[:40]}.')
    if isinstance(value, str) and not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise ValueError(f'"{key}" holds half of a surrogate pair, which is not text. Remove it.')
    return value
