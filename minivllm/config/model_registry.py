"""ModelRegistry: the class of each architecture, by name, so that choosing one imports no torch."""

from __future__ import annotations

import importlib
import importlib.machinery
import os
import re
import sys
import types
from typing import Any, ClassVar

from minivllm.config.family import families_by_architecture, family_of_config
from minivllm.protocol.errors import ConfigError

ENTRY_POINT_GROUP = "minivllm.models"
_SCRIPT = "__minivllm_script__"  # the name of the user's main script in the engine core's process


class ModelRegistry:
    """Adds architectures from outside the package. Public; see docs/adding-a-model.md."""

    _registered: ClassVar[dict[str, str]] = {}
    _classes: ClassVar[dict[str, type]] = {}  # keyed by class path, which need not be importable

    @classmethod
    def register_model(cls, model_arch: str, model_cls: type | str) -> None:
        """Serve configs that name `model_arch` with a subclass of CausalLM, or "module:Class".

        This applies to engines made afterwards, and overrides built-in models and entry points.
        """
        if not isinstance(model_arch, str):
            raise TypeError(f"model_arch must be a name, got {model_arch!r}.")
        if isinstance(model_cls, type):
            module = model_cls.__module__
            if module == "__main__" and (script := getattr(sys.modules[module], "__file__", None)):
                module = os.path.abspath(script)
            path = f"{module}:{model_cls.__qualname__}"
            cls._classes[path] = _checked(model_cls, path)
        elif not isinstance(model_cls, str):
            raise TypeError(f"model_cls must be a class or 'module:Class', got {model_cls!r}.")
        elif not re.fullmatch(r"[\w.]+:[\w.]+", path := model_cls):
            raise ConfigError(f"model_cls must have the form 'module:Class', got {model_cls!r}.")
        cls._registered[model_arch] = path

    @classmethod
    def get_supported_archs(cls) -> list[str]:
        """The architectures that have a model class. The transformers backend serves many more."""
        return list(families_by_architecture() | _entry_points() | cls._registered)


def find_model_class(fields: dict[str, Any]) -> str | None:
    """The model's class as "module:Class", which can be sent to the engine core's process."""
    if getattr(sys.modules.get(_SCRIPT), "_is_importing", False):
        raise ConfigError("it started an engine again")
    built_in = families_by_architecture()
    names = fields.get("architectures")
    if not names:  # without `architectures`, the model_type implies the causal LM architecture
        family = family_of_config(fields)
        names = [name for name, each in built_in.items() if each is family and not each.is_encoder]
    if not isinstance(names, list):
        raise ConfigError(f"The model's architectures must be a list of names, got {names!r}.")
    paths = {name: each.class_path for name, each in built_in.items()} | ModelRegistry._registered
    for name in map(str, names):
        if path := paths.get(name) or _entry_points().get(name):
            return path
    return None


def load_model_class(path: str) -> Any:
    if path in ModelRegistry._classes:
        return ModelRegistry._classes[path]
    module, _, name = path.rpartition(":")
    try:
        found = _import_script(module) if os.path.isabs(module) else importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError, OSError) as error:
        raise ConfigError(
            f"Cannot import the model class {path}: {error}. Define it at the top level of a "
            "module or script that Python can find."
        ) from error
    return _checked(found, path)


def _entry_points() -> dict[str, str]:
    """Model classes of installed plugins. The search is slow, so built-in models skip it."""
    from importlib.metadata import entry_points

    return {plugin.name: plugin.value for plugin in entry_points(group=ENTRY_POINT_GROUP)}


def _import_script(file: str) -> Any:
    """Import the main script under another name, so that its `__main__` block does not run."""
    if _SCRIPT not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(_SCRIPT, file)
        script: Any = types.ModuleType(_SCRIPT)
        script.__file__, script._is_importing, sys.modules[_SCRIPT] = file, True, script
        try:
            loader.exec_module(script)
        except (Exception, SystemExit) as error:
            raise ConfigError(
                f"The engine's process imports {file} for its model class, and the script failed "
                f'({error}). Put its work under `if __name__ == "__main__":`.'
            ) from error
        script._is_importing = False
    return sys.modules[_SCRIPT]


def _checked(found: Any, path: str) -> type:
    if not any(
        (base.__module__, base.__name__) == ("minivllm.models.causal_lm", "CausalLM")
        for base in getattr(found, "__mro__", ())
    ):
        raise ConfigError(
            f"{path} is not a subclass of minivllm.models.causal_lm.CausalLM. Classes written for "
            "vLLM or transformers have another interface: see docs/adding-a-model.md."
        )
    return found
