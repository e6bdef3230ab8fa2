"""Identifies a model's files by their content, so that a copy in another place is the same."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from minivllm.config.checkpoint.source import ModelSource
from minivllm.protocol.errors import ConfigError


def weight_files(source: ModelSource) -> list[Path]:
    """The checkpoint's .safetensors files, downloaded if need be."""
    if single := source.fetch("model.safetensors"):
        return [single]
    index = source.read_json("model.safetensors.index.json")
    if index is None:
        if source.is_local and (files := sorted(Path(source.name).glob("*.safetensors"))):
            return files
        raise ConfigError(
            f"{source.name} has no .safetensors weights. Pickled ones (.bin, .pt) are never "
            "loaded: save the model again with transformers. For random weights, pass "
            "--load-format dummy."
        )
    if not isinstance(index.get("weight_map"), dict):
        raise ConfigError(f"The index of {source.name} has no weight_map. Fetch the model again.")
    names = sorted(set(index["weight_map"].values()))
    with ThreadPoolExecutor(8) as downloads:
        shards = list(downloads.map(source.fetch, names))
    if missing := [name for name, shard in zip(names, shards, strict=True) if shard is None]:
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise ConfigError(f"{source.name} lacks {missing[0]}{more}. Fetch the model again.")
    return [shard for shard in shards if shard]


def hash_files(paths: Iterable[Path]) -> list[str]:
    """A hash of every byte of each file. Saved batch results depend on it: never change it."""
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(_hash_file, paths))


def _hash_file(path: Path) -> str:
    digest = xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    return digest.hexdigest()
