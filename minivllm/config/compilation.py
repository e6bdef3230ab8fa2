"""CompilationConfig: which steps replay a graph, and whether torch.compile sees the model."""

from __future__ import annotations

import dataclasses
import enum
import logging
import os
from dataclasses import dataclass
from typing import Any, TypeVar

from minivllm.config.options.option import from_environment
from minivllm.protocol.errors import ConfigError

logger = logging.getLogger(__name__)
_Enum = TypeVar("_Enum", bound=enum.Enum)


class CompilationMode(enum.IntEnum):
    """vLLM's names. All but NONE mean the same here. Public."""

    NONE = 0
    STOCK_TORCH_COMPILE = 1
    DYNAMO_TRACE_ONCE = 2
    VLLM_COMPILE = 3


class CUDAGraphMode(enum.Enum):
    """A full graph holds a whole step. Piecewise graphs leave attention out. Public."""

    NONE = 0
    PIECEWISE = 1
    FULL = 2
    FULL_DECODE_ONLY = 3
    FULL_AND_PIECEWISE = 4  # full for decode batches, piecewise for mixed ones


@dataclass(frozen=True)
class CompilationConfig:
    """The keys of `compilation_config`. None leaves the choice to `-O`. Public."""

    mode: CompilationMode | None = None
    cudagraph_mode: CUDAGraphMode | None = None  # stays None if nothing asks for one
    cudagraph_capture_sizes: list[int] | None = None  # in tokens
    max_cudagraph_capture_size: int | None = None
    backend: str = "inductor"
    cache_dir: str = ""

    @classmethod
    def from_options(
        cls, given: dict[str, Any] | int | None, level: int | None, enforce_eager: bool
    ) -> CompilationConfig:
        """A key beats the level."""
        keys = _modern_keys({"mode": given} if isinstance(given, int) else given or {})
        if level is not None:
            graphs = ("NONE", "PIECEWISE", "FULL_AND_PIECEWISE", "FULL_AND_PIECEWISE")[level]
            keys = {"mode": 3 if level else 0, "cudagraph_mode": graphs} | keys
        keys.setdefault("mode", 0)
        for name, kind in _ENUMS.items():
            if name in keys:
                keys[name] = _member(kind, name, keys[name])
        _check_values(keys)
        if enforce_eager:
            keys |= {"mode": CompilationMode.NONE, "cudagraph_mode": CUDAGraphMode.NONE}
        root = from_environment("CACHE_ROOT") or os.path.join(
            os.environ.get("XDG_CACHE_HOME") or "~/.cache", "minivllm"
        )
        folder = keys.get("cache_dir") or os.path.join(root, "torch_compile_cache")
        keys["cache_dir"] = os.path.abspath(os.path.expanduser(folder))
        return cls(**keys)


_ENUMS: dict[str, type[enum.Enum]] = {"mode": CompilationMode, "cudagraph_mode": CUDAGraphMode}
# These tune vLLM's own compiler passes and graph wrappers, and cannot change an answer.
_IGNORED = frozenset(
    "compile_sizes compile_ranges_split_points compile_mm_encoder cudagraph_copy_inputs "  # noqa: SIM905
    "cudagraph_num_of_warmups custom_ops inductor_compile_config inductor_passes pass_config "
    "splitting_ops use_inductor_graph_partition".split()
)


def _modern_keys(given: dict[str, Any]) -> dict[str, Any]:
    keys = {name: value for name, value in given.items() if value not in (None, "")}
    if "level" in keys:
        _imply(keys, "level", "mode", keys.pop("level"))
    if not keys.pop("use_inductor", True):
        _imply(keys, "use_inductor", "backend", "eager")
    if keys.pop("full_cuda_graph", False):
        also = ("FULL_DECODE_ONLY", "FULL_AND_PIECEWISE")
        _imply(keys, "full_cuda_graph", "cudagraph_mode", "FULL", *also)
    if not keys.pop("use_cudagraph", True):
        _imply(keys, "use_cudagraph", "cudagraph_mode", "NONE")
    if keys.get("cudagraph_capture_sizes") == []:
        _imply(keys, "an empty cudagraph_capture_sizes", "cudagraph_mode", "NONE")
    if ignored := sorted(keys.keys() & _IGNORED):
        logger.warning("Ignoring %s of --compilation-config: nothing to tune.", ", ".join(ignored))
    known = [field.name for field in dataclasses.fields(CompilationConfig)]
    if unknown := sorted(map(str, keys.keys() - _IGNORED - set(known))):
        raise ConfigError(
            f"--compilation-config has no key {', '.join(unknown)}. It takes {', '.join(known)}."
        )
    return {name: value for name, value in keys.items() if name in known}


def _imply(keys: dict[str, Any], cause: str, key: str, *values: Any) -> None:
    """Set `key` to the first of `values`, unless it has one of them already."""
    given = keys.setdefault(key, values[0])
    if kind := _ENUMS.get(key):
        given, values = _member(kind, key, given), tuple(_member(kind, key, v) for v in values)
    if given not in values:
        raise ConfigError(
            f"In --compilation-config, {cause} contradicts {key} {keys[key]!r}. Give only one."
        )


def _member(kind: type[_Enum], key: str, value: Any) -> _Enum:
    for member in kind:
        if value is member or str(value).upper() in (member.name, str(member.value)):
            return member
    names = ", ".join(member.name for member in kind)
    raise ConfigError(f"In --compilation-config, {key} must be one of {names}, got {value!r}.")


def _check_values(keys: dict[str, Any]) -> None:
    def is_size(value: Any) -> bool:
        return type(value) is int and value > 0

    rules = {
        "cudagraph_capture_sizes": (
            "a list of positive integers",
            lambda sizes: isinstance(sizes, list) and all(map(is_size, sizes)),
        ),
        "max_cudagraph_capture_size": ("a positive integer", is_size),
        "backend": ("inductor or eager", lambda name: name in ("inductor", "eager")),
        "cache_dir": ("a folder", lambda path: isinstance(path, str | os.PathLike)),
    }
    for key, (wanted, holds) in rules.items():
        if key in keys and not holds(keys[key]):
            raise ConfigError(
                f"In --compilation-config, {key} must be {wanted}, got {keys[key]!r}."
            )
