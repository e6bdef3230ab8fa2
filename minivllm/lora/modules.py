"""`--lora-modules`: the adapters that a server starts with. An invalid one fails start-up."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from minivllm.config import VllmConfig
from minivllm.lora.checkpoint import AdapterCheckpoint
from minivllm.protocol.errors import ConfigError, RequestError
from minivllm.protocol.lora import LoRARequest


def read_modules(entries: list[str | dict[str, Any]], config: VllmConfig) -> list[LoRARequest]:
    """Parse the entries, and validate each adapter as far as possible before the model loads."""
    taken, requests = set(config.model_config.served_model_names), []
    with as_config_errors():
        for number, entry in enumerate(entries, start=1):
            fields = _fields(entry)
            request = LoRARequest(
                fields["name"], number, fields["path"], fields.get("base_model_name")
            )
            if request.lora_name in taken:
                raise RequestError(f"The name {request.lora_name!r} is taken. Choose another.")
            taken.add(request.lora_name)
            AdapterCheckpoint(request, config)
            requests.append(request)
    return requests


@contextlib.contextmanager
def as_config_errors() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise ConfigError(f"--lora-modules: {error}") from None


def _fields(entry: str | dict[str, Any]) -> dict[str, Any]:
    fields: Any = entry
    if isinstance(entry, str) and entry.lstrip().startswith("{"):
        with contextlib.suppress(ValueError):
            fields = json.loads(entry)
    elif isinstance(entry, str) and "=" in entry:
        fields = dict(zip(("name", "path"), map(str.strip, entry.split("=", 1)), strict=True))
    if not isinstance(fields, dict) or fields.keys() - {"base_model_name"} != {"name", "path"}:
        raise RequestError(
            "Give each adapter as name=path, or as JSON with name, path and optionally "
            f"base_model_name. Got {entry!r}."
        )
    return fields
