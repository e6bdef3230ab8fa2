"""Checkpoint: a model's settings and weight files, whatever format they are stored in."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from minivllm.config.checkpoint.sentence_transformers import SentenceFiles
from minivllm.config.checkpoint.source import ModelSource


@dataclass
class Checkpoint(abc.ABC):
    """Every format answers in transformers' terms. Only `weight_files` downloads weights."""

    source: ModelSource
    remedy: ClassVar[str]  # for tensors that do not match the config

    @abc.abstractmethod
    def read_json(self, filename: str) -> dict[str, Any] | None:
        """config.json, generation_config.json or the like. None if the model has no such file."""

    @abc.abstractmethod
    def weight_files(self) -> list[Path]:
        """The files that hold the tensors, downloaded if need be."""

    @abc.abstractmethod
    def tensor_names(self) -> list[str]: ...

    @abc.abstractmethod
    def vocabulary(self) -> dict[str, int] | None:
        """The ids of the ordinary tokens, if the checkpoint tells."""

    @abc.abstractmethod
    def is_embedder(self) -> bool:
        """Whether the model was saved to pool its hidden states."""

    @abc.abstractmethod
    def sentence_files(self) -> SentenceFiles:
        """How it pools them."""
