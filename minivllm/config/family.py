"""Family: what must be known of a model family before torch is imported, and how to look it up.

config/ names no family. The entries are in models/families.py, beside the model classes, and are
loaded by name just as those classes are.
"""

from __future__ import annotations

import functools
import importlib
from dataclasses import dataclass, field
from typing import Any

MODELS_PACKAGE = "minivllm.models"


@dataclass(frozen=True)
class Family:
    """One entry of models/families.py. Most families need only the first two fields."""

    model_type: str  # as in config.json
    # As "module:Class" within minivllm.models. None leaves the family to the transformers backend.
    model_class: str | None = None
    # Its names under `architectures` in config.json, if those differ from the name of the class.
    architectures: tuple[str, ...] = ()

    # How to read config.json. These facts go by its model_type, whichever class runs the model.
    defaults: dict[str, Any] = field(default_factory=dict)  # transformers', for missing fields
    rope_type_aliases: dict[str, str] = field(default_factory=dict)
    length_includes_rope_scaling: bool = False  # max_position_embeddings is already scaled
    positions_follow_padding: bool = False  # the first position is pad_token_id + 1
    overflows_in_float16: bool = False
    auto_map_is_copy: bool = False  # the code in its repositories is a copy of transformers'
    is_speech: bool = False  # it transcribes audio, with Whisper's special tokens

    # What the model class can do.
    image_processor: str | None = None  # a class in engine/media/processors.py, if it takes images
    is_shardable: bool = True  # by tensor and pipeline parallelism
    is_encoder: bool = False  # its attention is bidirectional, so it only pools
    # A classifier's layers, by their names in the checkpoint. The hidden layer has a tanh.
    classifier_hidden: str | None = None
    classifier: str = "score"
    token_classifier: str = "score"

    @property
    def class_path(self) -> str | None:
        return self.model_class and f"{MODELS_PACKAGE}.{self.model_class}"


@functools.cache
def families() -> tuple[Family, ...]:
    return importlib.import_module(f"{MODELS_PACKAGE}.families").FAMILIES


def families_by_architecture() -> dict[str, Family]:
    """The families that have a model class, under each of their architecture names."""
    return {
        name: family
        for family in families()
        if family.model_class
        for name in family.architectures or [family.model_class.partition(":")[2]]
    }


def family_of_config(fields: dict[str, Any]) -> Family:
    """By the model_type of config.json. An unknown type has the default of every fact."""
    model_type = fields.get("model_type")
    return next((each for each in families() if each.model_type == model_type), Family(""))


def family_of_class(path: str | None) -> Family:
    """By the "module:Class" of a model. A class from outside the package has the defaults."""
    return next((each for each in families() if path and each.class_path == path), Family(""))
