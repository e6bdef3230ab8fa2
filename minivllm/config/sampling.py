"""Resolves --logits-processors: from classes to importable names, and back."""

from __future__ import annotations

import importlib
import operator
from typing import Any

from minivllm.protocol.errors import ConfigError
from minivllm.protocol.logits_processor import LogitsProcessor


def importable_names(given: tuple[Any, ...]) -> tuple[str, ...]:
    """The names by which an engine core in another process can import these processors."""
    names = tuple(p if isinstance(p, str) else f"{p.__module__}:{p.__qualname__}" for p in given)
    for name in names:
        if name.startswith("__main__:") or "<locals>" in name:
            raise ConfigError(
                f"The engine's process cannot import the logits processor {name}. "
                "Move it to the top level of a module."
            )
    return names


def load_logits_processors(given: tuple[Any, ...]) -> list[Any]:
    """The processors' classes. Each is given as a class, or as a name to import."""
    classes = []
    for each in given:
        found = each
        if isinstance(each, str):
            module, _, name = each.partition(":") if ":" in each else each.rpartition(".")
            try:
                found = operator.attrgetter(name)(importlib.import_module(module))
            except Exception as error:  # importing a user's module may raise anything
                raise ConfigError(
                    f"Cannot load the logits processor {each!r}: {error!r}. Give it as "
                    "package.module:Class, installed or on PYTHONPATH."
                ) from error
        if not isinstance(found, type) or not issubclass(found, LogitsProcessor):
            raise ConfigError(
                f"The logits processor {each!r} is not a subclass of "
                "minivllm.v1.sample.logits_processor.LogitsProcessor."
            )
        classes.append(found)
    return classes
