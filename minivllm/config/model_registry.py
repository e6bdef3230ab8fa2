"""ModelRegistry: the class of each architecture, by name, so that choosing one imports no torch."""

from __future__ import annotations

import importlib
import importlib.machinery
import os
import re
import sys
import types
from typing import Any, ClassVar

from minivllm.protocol.errors import ConfigError

ENTRY_POINT_GROUP = "minivllm.models"
_SCRIPT = "__minivllm_script__"  # the user's __main__, when the core's process imports it

# architecture -> its class in minivllm.models, and the model_type of a config that names none
_BUILT_IN = {
    "LlamaForCausalLM": ("llama:LlamaForCausalLM", "llama"),
    "LLaMAForCausalLM": ("llama:LlamaForCausalLM", None),
    "MistralForCausalLM": ("mistral:MistralForCausalLM", "mistral"),
    "Qwen2ForCausalLM": ("qwen2:Qwen2ForCausalLM", "qwen2"),
    "Qwen3ForCausalLM": ("qwen3:Qwen3ForCausalLM", "qwen3"),
    "MixtralForCausalLM": ("mixtral:MixtralForCausalLM", "mixtral"),
    "Qwen3MoeForCausalLM": ("qwen3_moe:Qwen3MoeForCausalLM", "qwen3_moe"),
    "GemmaForCausalLM": ("gemma:GemmaForCausalLM", "gemma"),
    "Gemma2ForCausalLM": ("gemma:Gemma2ForCausalLM", "gemma2"),
    "Gemma3ForCausalLM": ("gemma:Gemma3ForCausalLM", "gemma3_text"),
    "Gemma3ForConditionalGeneration": ("gemma:Gemma3ForCausalLM", "gemma3"),
    "Idefics3ForConditionalGeneration": ("idefics3:Idefics3ForConditionalGeneration", "idefics3"),
    "SmolVLMForConditionalGeneration": ("idefics3:Idefics3ForConditionalGeneration", "smolvlm"),
    "Qwen2_5_VLForConditionalGeneration": (
        "qwen2_5_vl:Qwen2_5_VLForConditionalGeneration",
        "qwen2_5_vl",
    ),
    "Phi3ForCausalLM": ("phi3:Phi3ForCausalLM", "phi3"),
    "GPT2LMHeadModel": ("gpt2:GPT2LMHeadModel", "gpt2"),
    # pooling.py leads the other architectures of these families here.
    "BertModel": ("bert:BertModel", None),
    "RobertaModel": ("bert:BertModel", None),
    "XLMRobertaModel": ("bert:BertModel", None),
    "CamembertModel": ("bert:BertModel", None),
    "WhisperForConditionalGeneration": ("whisper:WhisperForConditionalGeneration", "whisper"),
}


class ModelRegistry:
    """Adds architectures from outside the package. Public; see docs/adding-a-model.md."""

    _registered: ClassVar[dict[str, str]] = {}
    _classes: ClassVar[dict[str, type]] = {}  # by their path, which need not be importable here

    @classmethod
    def register_model(cls, model_arch: str, model_cls: type | str) -> None:
        """Serve configs that name `model_arch` with a subclass of CausalLM, or "module:Class".

        It holds for engines made afterwards, and goes before our own models and entry points.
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
        """Those with a class of their own. The transformers back end serves many more."""
        return list(_BUILT_IN | _entry_points() | cls._registered)


def find_model_class(fields: dict[str, Any]) -> str | None:
    """As "module:Class", which can be sent to the core's process."""
    if getattr(sys.modules.get(_SCRIPT), "_is_importing", False):
        raise ConfigError("it started an engine again")
    names = fields.get("architectures") or [
        name for name, (_, kind) in _BUILT_IN.items() if kind and kind == fields.get("model_type")
    ]
    if not isinstance(names, list):
        raise ConfigError(f"The model's architectures must be a list of names, got {names!r}.")
    paths = {name: f"minivllm.models.{path}" for name, (path, _) in _BUILT_IN.items()}
    paths |= ModelRegistry._registered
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
    """Read only for an architecture that we lack, since the search takes a while."""
    from importlib.metadata import entry_points

    return {plugin.name: plugin.value for plugin in entry_points(group=ENTRY_POINT_GROUP)}


def _import_script(file: str) -> Any:
    """Under another name, as multiprocessing does, so that its guarded part does not run."""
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
