"""PretrainedCheckpoint: a model as transformers saves it, in JSON files and weight files."""

from __future__ import annotations

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minivllm.config.checkpoint.interface import Checkpoint
from minivllm.config.checkpoint.pickled_names import pickled_names
from minivllm.config.checkpoint.sentence_transformers import SentenceFiles
from minivllm.protocol.errors import ConfigError

SAFETENSORS, PICKLED = "model.safetensors", "pytorch_model.bin"
_PATTERNS = {SAFETENSORS: "*.safetensors", PICKLED: "pytorch_model-*.bin"}  # without an index


@dataclass
class PretrainedCheckpoint(Checkpoint):
    remedy = "Check that config.json and the weights belong together, and are complete."

    load_format: str = "auto"

    @property
    def file_names(self) -> list[str]:
        """The names that an unsharded weight file may have, the preferred one first."""
        only = {"safetensors": [SAFETENSORS], "pt": [PICKLED]}
        return only.get(self.load_format, [SAFETENSORS, PICKLED])

    def read_json(self, filename: str) -> dict[str, Any] | None:
        return self.source.read_json(filename)

    def weight_files(self) -> list[Path]:
        for name in self.file_names:
            if files := self._files_of(name):
                return files
        raise self._no_weights()

    def _no_weights(self) -> ConfigError:
        remedy = f"For its GGUF files, name one, as in {self.source.name}:Q4_K_M."
        if len(self.file_names) == 1:
            remedy = f"Leave --load-format {self.load_format} out to read any format."
        return ConfigError(
            f"{self.source.name} has no weights: no {' or '.join(self.file_names)}, and no shards. "
            f"{remedy} For random weights, pass --load-format dummy."
        )

    def module_file(self, folder: str) -> Path | None:
        """The weights of a module that sentence-transformers keeps in a subfolder."""
        found = (self.source.fetch(f"{folder}/{name}") for name in self.file_names)
        return next(filter(None, found), None)

    def _files_of(self, name: str) -> list[Path]:
        source = self.source
        index = source.read_json(f"{name}.index.json")
        # Beside the single file, an index is stale unless it lists that file, as one with an
        # MTP head in a second file does.
        if (single := source.fetch(name)) and single.name not in _files_in(index):
            return [single]
        if index is None:
            return sorted(Path(source.name).glob(_PATTERNS[name])) if source.is_local else []
        if not (names := sorted(_files_in(index))):
            raise ConfigError(
                f"The index of {source.name} has no weight_map. Fetch the model again."
            )
        with ThreadPoolExecutor(8) as downloads:
            shards = list(downloads.map(source.fetch, names))
        if missing := [name for name, shard in zip(names, shards, strict=True) if shard is None]:
            more = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise ConfigError(f"{source.name} lacks {missing[0]}{more}. Fetch the model again.")
        return [shard for shard in shards if shard]

    def is_on_disk(self) -> bool:
        if (source := self.source).is_local:
            return True
        from huggingface_hub import try_to_load_from_cache

        def is_cached(name: str) -> bool:
            where = (source.download_dir, source.revision)
            return isinstance(try_to_load_from_cache(source.name, name, *where), str)

        return any(
            all(map(is_cached, _files_in(source.read_json(f"{name}.index.json")) or [name]))
            for name in self.file_names
        )

    def hub_metadata(self) -> Any:
        """The headers of a hub model's safetensors, or None if a start would read no such files."""
        from huggingface_hub import errors, get_safetensors_metadata

        source = self.source
        if SAFETENSORS not in self.file_names:
            return None
        try:
            return get_safetensors_metadata(source.name, revision=source.revision)
        except errors.NotASafetensorsRepoError:
            return None
        except Exception as error:
            raise ConfigError(
                f"Cannot read the headers of the .safetensors files of {source.name}: {error} "
                "To judge by the config alone, pass --load-format dummy."
            ) from error

    def why_no_headers(self) -> ConfigError:
        """For a model of which `hub_metadata` is None."""
        pickles = {PICKLED, f"{PICKLED}.index.json"}
        if PICKLED not in self.file_names or pickles.isdisjoint(self.source.listing()[1]):
            return self._no_weights()
        return ConfigError(
            f"{self.source.name} is read from {PICKLED}, which cannot be checked before it is "
            "downloaded. To judge by the config alone, pass --load-format dummy."
        )

    def tensor_names(self) -> list[str]:
        """Downloads only pickles, which have no header. The loader reports a damaged file."""
        from safetensors import SafetensorError, safe_open

        if not self.is_on_disk() and SAFETENSORS in self.file_names:
            index = self.read_json("model.safetensors.index.json") or {}
            if files := index.get("weight_map") or getattr(self.hub_metadata(), "weight_map", None):
                return list(files)
        names: list[str] = []
        for path in self.weight_files():
            with contextlib.suppress(SafetensorError, OSError):
                names += pickled_names(path) if is_pickled(path) else safe_open(path, "np").keys()
        return names

    def vocabulary(self) -> dict[str, int] | None:
        file = self.read_json("tokenizer.json") or {}
        tokens = (file.get("model") or {}).get("vocab") or {}
        if isinstance(tokens, list):  # a Unigram model lists (token, score)
            tokens = {token: index for index, (token, _) in enumerate(tokens)}
        added = {token["id"] for token in file.get("added_tokens") or ()}
        return {token: index for token, index in tokens.items() if index not in added} or None

    def is_embedder(self) -> bool:
        return SentenceFiles.pool(self.source)

    def sentence_files(self) -> SentenceFiles:
        return SentenceFiles.read(self.source)


def is_pickled(weight_file: Path) -> bool:
    return weight_file.suffix == ".bin"


def _files_in(index: dict[str, Any] | None) -> set[str]:
    files = (index or {}).get("weight_map")
    return set(files.values()) if isinstance(files, dict) else set()
