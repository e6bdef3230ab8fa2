"""File: reads byte ranges of one GGUF file, on disk or on the hub, without downloading it."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from minivllm.config.checkpoint.source import ModelSource
from minivllm.protocol.errors import ConfigError


@dataclass(frozen=True)
class File:
    source: ModelSource
    name: str  # an absolute path, or a name in the source's repository

    @classmethod
    def of(cls, source: ModelSource, name: str) -> File:
        """Equal for all sources that have the file, so that its header is read once."""
        return cls(replace(source, gguf=None), name)

    def __str__(self) -> str:
        return self.name if Path(self.name).is_absolute() else f"{self.source.name}:{self.name}"

    def on_disk(self) -> Path | None:
        if Path(self.name).is_absolute():
            return Path(self.name)
        from huggingface_hub import try_to_load_from_cache

        source = self.source
        found = try_to_load_from_cache(source.name, self.name, source.download_dir, source.revision)
        return Path(found) if isinstance(found, str) else None

    def fetch(self) -> Path:
        if (path := self.on_disk() or self.source.fetch(self.name)) is None:
            raise ConfigError(f"{self} is not in the cache. Unset HF_HUB_OFFLINE to download it.")
        return path

    def stamp(self) -> tuple[int, ...]:
        """Changes whenever the file does. A hub file belongs to one commit, and never changes."""
        if (path := self.on_disk()) is None:
            return ()
        try:
            status = path.stat()
        except OSError as error:
            raise ConfigError(f"Cannot read {self}: {error.strerror}.") from error
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def size(self) -> int:
        return (self.stamp() or self._remote_size)[0]

    def read(self, offset: int, size: int) -> bytearray:
        if (path := self.on_disk()) is None:
            data = self._read_remote(offset, size)
        else:
            data = bytearray(size)
            try:
                with path.open("rb") as file:
                    file.seek(offset)
                    del data[file.readinto(data) :]
            except OSError as error:
                raise ConfigError(f"Cannot read {self}: {error.strerror}.") from error
        if len(data) < size:
            raise ConfigError(f"{self} was cut short while it was read. Download it again.")
        return data

    @functools.cached_property
    def _remote_size(self) -> tuple[int]:
        from huggingface_hub import get_hf_file_metadata

        with self.source.hub_errors(self.name):
            return (get_hf_file_metadata(self._url()).size or 0,)

    def _read_remote(self, offset: int, size: int) -> bytearray:
        from huggingface_hub import get_session, utils

        headers = utils.build_hf_headers() | {"Range": f"bytes={offset}-{offset + size - 1}"}
        data, session = bytearray(), get_session()
        with (
            self.source.hub_errors(self.name),
            session.stream("GET", self._url(), headers=headers, timeout=60) as reply,
        ):
            utils.hf_raise_for_status(reply)
            skip = 0 if reply.status_code == 206 else offset  # a mirror may ignore the range
            for piece in reply.iter_bytes():
                data += piece[skip : skip + size - len(data)]
                skip = max(0, skip - len(piece))
                if len(data) == size:
                    break
        return data

    def _url(self) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.source.name, self.name, revision=self.source.revision)
