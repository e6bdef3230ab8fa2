"""SafetensorsCheckpoint: a model as transformers saves it, in JSON and .safetensors files."""

from __future__ import annotations

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from minivllm.config.checkpoint.interface import Checkpoint
from minivllm.config.checkpoint.sentence_transformers import SentenceFiles
from minivllm.protocol.errors import ConfigError


class SafetensorsCheckpoint(Checkpoint):
    remedy = "Check that config.json and the weights belong together, and are complete."

    def read_json(self, filename: str) -> dict[str, Any] | None:
        return self.source.read_json(filename)

    def weight_files(self) -> list[Path]:
        source = self.source
        index = source.read_json("model.safetensors.index.json")
        # Beside model.safetensors, an index is stale unless it lists that file, as one with an
        # MTP head in a second file does.
        if (single := source.fetch("model.safetensors")) and single.name not in _files_in(index):
            return [single]
        if index is None:
            if source.is_local and (files := sorted(Path(source.name).glob("*.safetensors"))):
                return files
            raise ConfigError(
                f"{source.name} has no .safetensors weights. Pickled ones (.bin, .pt) are never "
                "loaded: save the model again with transformers. For its GGUF files, "
                f"name one, as in {source.name}:Q4_K_M. For random weights, pass "
                "--load-format dummy."
            )
        if not isinstance(index.get("weight_map"), dict):
            raise ConfigError(
                f"The index of {source.name} has no weight_map. Fetch the model again."
            )
        names = sorted(_files_in(index))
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

        names = _files_in(source.read_json("model.safetensors.index.json")) or {"model.safetensors"}
        where = (source.download_dir, source.revision)
        return all(isinstance(try_to_load_from_cache(source.name, n, *where), str) for n in names)

    def hub_metadata(self) -> Any:
        """The headers of a hub model's .safetensors files, read without downloading the files."""
        from huggingface_hub import get_safetensors_metadata

        source = self.source
        try:
            return get_safetensors_metadata(source.name, revision=source.revision)
        except Exception as error:
            raise ConfigError(
                f"Cannot read the headers of the .safetensors files of {source.name}: {error} "
                "To judge by the config alone, pass --load-format dummy."
            ) from error

    def tensor_names(self) -> list[str]:
        """Downloads no weights. A damaged file counts as empty here, and the loader reports it."""
        from safetensors import SafetensorError, safe_open

        if not self.is_on_disk():
            index = self.read_json("model.safetensors.index.json") or {}
            return list(index.get("weight_map") or self.hub_metadata().weight_map)
        names: list[str] = []
        for path in self.weight_files():
            with contextlib.suppress(SafetensorError, OSError):
                names += safe_open(path, "numpy").keys()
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


def _files_in(index: dict[str, Any] | None) -> set[str]:
    files = (index or {}).get("weight_map")
    return set(files.values()) if isinstance(files, dict) else set()
