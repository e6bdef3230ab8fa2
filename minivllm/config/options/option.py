"""How an option is declared and checked. Flags, YAML keys and the docs derive from these fields."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import os
import types
import typing
from typing import Any, Literal

from minivllm.protocol.errors import ConfigError

_QUANTIZED = ("fp8", "int8", "int4", "awq", "gptq")


@dataclasses.dataclass(frozen=True)
class Option:
    """What a field says of itself, beyond its name, type and default."""

    help: str
    aliases: tuple[str, ...] = ()  # other flags, with their dashes
    minimum: float | None = None
    # "absent": a vLLM feature that we lack, refused unless its value is among `neutral`.
    # "ignored": tunes vLLM's internals and cannot change an answer, so it only gets a warning.
    status: Literal["supported", "absent", "ignored"] = "supported"
    neutral: tuple[Any, ...] = ()
    changes_answers: bool = True  # if so, run-batch keeps results of different values apart


def option(default: Any, help: str, *aliases: str, minimum: float | None = None) -> Any:
    return _field(default, Option(help, aliases, minimum))


def operational(default: Any, help: str, *aliases: str, minimum: float | None = None) -> Any:
    """An option that changes no answer: only speed, memory, logs, or which requests are refused."""
    return _field(default, Option(help, aliases, minimum, changes_answers=False))


def absent(feature: str, *neutral: Any, aliases: tuple[str, ...] = ()) -> Any:
    """The first neutral value is the default; None is always neutral."""
    return _field(
        neutral[0] if neutral else None, Option(feature, aliases, None, "absent", neutral)
    )


def ignored() -> Any:
    return _field(None, Option("Has no effect here.", status="ignored"))


def _field(default: Any, spec: Option) -> Any:
    return dataclasses.field(default=default, metadata={"option": spec})


@functools.cache
def options_of(cls: type) -> list[tuple[dataclasses.Field[Any], Any, Option]]:
    """Each option of a dataclass: its field, its resolved type and its declaration."""
    hints = typing.get_type_hints(cls)
    return [(f, hints[f.name], f.metadata["option"]) for f in dataclasses.fields(cls)]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_options(args: Any) -> list[str]:
    """Refuse wrong types, low values and absent features. Returns the ignored flags in use."""
    unused = []
    for field, kind, spec in options_of(type(args)):  # type: ignore[arg-type]
        name, value = flag(field.name), getattr(args, field.name)
        if spec.status == "ignored":
            unused += [name] if value is not None else []
        elif spec.status == "absent":
            if value is not None and value not in spec.neutral:
                raise ConfigError(
                    f"minivllm does not support {spec.help} yet ({name} is {value!r}). "
                    f"Leave {name} out."
                )
        elif not _has_type(value, kind):
            hint = wrong_value_hint(name, value)
            raise ConfigError(f"{name} must be {describe_type(kind)}, got {value!r}.{hint}")
        elif spec.minimum is not None and isinstance(value, int | float) and value < spec.minimum:
            raise ConfigError(f"{name} must be at least {spec.minimum}, got {value}.")
    return unused


def alternatives(kind: Any) -> tuple[Any, ...]:
    """The members of a union, or the type alone."""
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return typing.get_args(kind) if is_union else (kind,)


def describe_type(kind: Any) -> str:
    words = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}
    words |= {dict: "a JSON object", list: "a list"}
    parts: list[str] = []
    for member in alternatives(kind):
        if typing.get_origin(member) is Literal:
            parts += map(repr, typing.get_args(member))
        elif member is not type(None):
            parts.append(words[typing.get_origin(member) or member])
    return " or ".join(parts)


def _has_type(value: Any, kind: Any) -> bool:
    for member in alternatives(kind):
        origin = typing.get_origin(member)
        if origin is Literal:
            matches = value in typing.get_args(member)
        elif origin is list:
            item = typing.get_args(member)[0]
            matches = isinstance(value, list) and all(_has_type(v, item) for v in value)
        elif member in (int, float):
            number = numbers.Integral if member is int else numbers.Real
            matches = isinstance(value, number) and not isinstance(value, bool)
        else:
            matches = isinstance(value, origin or member)
        if matches:
            return True
    return False


def wrong_value_hint(name: str, value: Any) -> str:
    """For a value that belongs to another option."""
    if name == "--dtype" and (kind := str(value).lower().removeprefix("torch.")) in _QUANTIZED:
        return f" For {kind} weights, pass --quantization {kind}."
    return ""


def from_environment(name: str) -> str | None:
    """The variable MINIVLLM_<name>, or else VLLM_<name>."""
    return os.environ.get(f"MINIVLLM_{name}") or os.environ.get(f"VLLM_{name}") or None


def is_switched_on(name: str) -> bool:
    text = (from_environment(name) or "0").lower()
    if text not in ("0", "1", "false", "true"):
        raise ConfigError(f"The variable VLLM_{name} must be 0 or 1, got {text!r}.")
    return text in ("1", "true")
