"""Architecture and Projector: how llama.cpp stores one model family, and its vision tower.

config/ names no family. Every module of models/gguf/ lists its own in a tuple called ENTRIES.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.gguf.tensors import Computed, Tensors, View
from minivllm.config.checkpoint.hf_fields import Fields
from minivllm.config.family import MODELS_PACKAGE

# GGUF's name of a tensor -> transformers'. Both leave out a suffix, .weight or .bias, that they
# share. {n} is a block's number, and {e} takes a stack apart into its experts.
Names = dict[str, str]


@dataclass(frozen=True)
class Architecture:
    name: str  # general.architecture
    config: Callable[[Metadata], Fields]  # config.json; it must read or ignore every setting
    names: Names
    # Reverses the converter's changes, under GGUF's names, given the result of `config`.
    undo: Callable[[Tensors, Fields], None] = lambda tensors, config: None
    # For a family that shares its GGUF name with another, which then has no such test.
    matches: Callable[[Metadata], bool] | None = None


@dataclass(frozen=True)
class Projector:
    """The vision tower in an mmproj file. Its keys go without "clip."."""

    name: str  # clip.projector_type
    architectures: tuple[str, ...]  # of the text models that it serves
    # The whole config.json, from the mmproj's settings, the text model's, and its config.
    config: Callable[[Metadata, Metadata, Fields], Fields]
    preprocessor: Callable[[Metadata], Fields]  # preprocessor_config.json
    names: Names
    undo: Callable[[Tensors, Fields], None] = lambda tensors, config: None
    text_prefix: str = "model.language_model."  # replaces "model." in the text model's names


def in_blocks(names: Names, prefix: str = "model.layers.{n}", block: str = "blk.{n}") -> Names:
    return {f"{block}.{theirs}": f"{prefix}.{own}" for theirs, own in names.items()}


def renamed(tensors: Tensors, names: Names) -> Iterator[tuple[str, View | Computed]]:
    """A tensor that `names` lacks keeps its name, so the loader reports it as unexpected."""
    for name, tensor in tensors.items():
        block = re.search(r"(?<=\.)\d+(?=\.)", name)
        numbered = name[: block.start()] + "{n}" + name[block.end() :] if block else name
        for key in name, numbered:
            stem, _, suffix = key.rpartition(".")
            if own := names.get(key) or (stem in names and f"{names[stem]}.{suffix}"):
                name = own.replace("{n}", block[0] if block else "")
                break
        if "{e}" in name and isinstance(tensor, View) and len(tensor.shape) > 1:
            yield from ((name.format(e=e), one) for e, one in enumerate(tensor.unstack()))
        else:
            yield name, tensor


def find_architecture(metadata: Metadata) -> Architecture | None:
    named = [each for each in entries(Architecture) if each.name == metadata.architecture]
    named.sort(key=lambda each: each.matches is None)
    return next((each for each in named if not each.matches or each.matches(metadata)), None)


@functools.cache
def entries(kind: type) -> list[Any]:
    package = importlib.import_module(f"{MODELS_PACKAGE}.gguf")
    names = (f"{package.__name__}.{each.name}" for each in pkgutil.iter_modules(package.__path__))
    found = (getattr(importlib.import_module(name), "ENTRIES", ()) for name in names)
    return [entry for listed in found for entry in listed if isinstance(entry, kind)]
