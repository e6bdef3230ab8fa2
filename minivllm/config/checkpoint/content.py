"""Lists the files that make up a model, and hashes them, so that a copy elsewhere matches."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from minivllm.config.checkpoint.source import ModelSource
from minivllm.protocol.errors import ConfigError

_TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
# The files from which transformers builds the vocabulary if there is no tokenizer.json.
VOCABULARY_FILES = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "tekken.json")


def weight_files(source: ModelSource) -> list[Path]:
    """The checkpoint's .safetensors files, downloaded if need be."""
    index = source.read_json("model.safetensors.index.json")
    # Beside model.safetensors, an index is stale unless it lists that file, as one with an MTP
    # head in a second file does.
    if (single := source.fetch("model.safetensors")) and single.name not in _files_in(index):
        return [single]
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
    names = sorted(_files_in(index))
    with ThreadPoolExecutor(8) as downloads:
        shards = list(downloads.map(source.fetch, names))
    if missing := [name for name, shard in zip(names, shards, strict=True) if shard is None]:
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise ConfigError(f"{source.name} lacks {missing[0]}{more}. Fetch the model again.")
    return [shard for shard in shards if shard]


def _files_in(index: dict[str, Any] | None) -> set[str]:
    files = (index or {}).get("weight_map")
    return set(files.values()) if isinstance(files, dict) else set()


def is_on_disk(source: ModelSource) -> bool:
    if source.is_local:
        return True
    from huggingface_hub import try_to_load_from_cache

    names = _files_in(source.read_json("model.safetensors.index.json")) or {"model.safetensors"}
    where = (source.download_dir, source.revision)
    return all(isinstance(try_to_load_from_cache(source.name, n, *where), str) for n in names)


def hub_metadata(source: ModelSource) -> Any:
    """The headers of a hub model's .safetensors files, read without downloading the files."""
    from huggingface_hub import get_safetensors_metadata

    try:
        return get_safetensors_metadata(source.name, revision=source.revision)
    except Exception as error:
        raise ConfigError(
            f"Cannot read the headers of the .safetensors files of {source.name}: {error} "
            "To judge by the config alone, pass --load-format dummy."
        ) from error


def tensor_names(source: ModelSource) -> list[str]:
    """Downloads no weights. A damaged file counts as empty here, and the loader reports it."""
    from safetensors import SafetensorError, safe_open

    if not is_on_disk(source):
        index = source.read_json("model.safetensors.index.json") or {}
        return list(index.get("weight_map") or hub_metadata(source).weight_map)
    names: list[str] = []
    for path in weight_files(source):
        with contextlib.suppress(SafetensorError, OSError):
            names += safe_open(path, "numpy").keys()
    return names


def tokenizer_files(source: ModelSource) -> tuple[ModelSource, dict[str, Path]]:
    """The source pinned to one commit, and by name the files that transformers reads from it.

    Each file is fetched by name, so a failed download raises and never passes for a missing file.
    """
    files = {}
    for name in _TOKENIZER_SETTINGS:
        if file := source.fetch(name):
            source, files[name] = source.pinned_to(file), file
    files |= source.fetch_all([TOOL_TEMPLATE, "tokenizer.json"])
    if "tokenizer.json" not in files:
        files |= source.fetch_all(VOCABULARY_FILES)
    return source, files


def hash_files(paths: Iterable[Path]) -> list[str]:
    """A hash of every byte of each file. Never change the hash: saved batch results hold it."""
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(_hash_file, paths))


def _hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
