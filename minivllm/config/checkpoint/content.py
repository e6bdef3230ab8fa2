"""Lists a tokenizer's files, and hashes a model's, so that a copy elsewhere matches."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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


def has_tokenizer_files(folder: str) -> bool:
    patterns = ("tokenizer*", "vocab.*", "*.model", "*.tiktoken", "tekken.json")
    return any(any(Path(folder).expanduser().glob(pattern)) for pattern in patterns)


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
