"""KVFolder: KV blocks as files, in a size-limited folder that several engines may share.

There are no locks and no fsync. A file is created with mode 0600 by an atomic rename, and each read
verifies its checksum. So a crash, a power cut or another engine can at worst cause a cache miss.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import stat
import struct
import tempfile
import time
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

logger = logging.getLogger(__name__)

Block = NDArray[np.uint8]
FORMAT_VERSION = 1
# A block file's header: magic, version, data length, name (identity, then key), data's XXH3-128.
HEADER = struct.Struct("<8sIQ50s16s")
RETRY_SECONDS = 5.0  # after a failed write, disk writes pause for this long
_BLOCK_FILE = re.compile(r"([0-9a-f]{100})\.(kv|\w+\.tmp)")


class KVFolder:
    """Any thread may read, and one writes. A file's mtime is its last use, for LRU eviction."""

    def __init__(self, root: str, max_bytes: int, block_bytes: int, *, is_writer: bool) -> None:
        self.path = Path(root, f"minivllm-kv-{os.getuid()}")
        self.is_writer = is_writer
        self.last_used: dict[bytes, float] = {}  # when each known block file was last used
        self._max_bytes = max_bytes
        self._file_bytes = HEADER.size + block_bytes
        self._room = 0  # bytes that may be written before the folder is scanned again
        self._retry_time = 0.0
        self._warnings: dict[str, float] = {}

    def has(self, name: bytes) -> bool:
        return os.access(self._file(name), os.R_OK)

    def read(self, name: bytes) -> Block | None:
        content = np.empty(self._file_bytes + 1, np.uint8)  # a spare byte detects oversized files
        try:
            with open(self._file(name), "rb", opener=_open_nofollow) as file:
                size = file.readinto(content.data)
                is_own_file = os.fstat(file.fileno()).st_uid == os.getuid()
        except FileNotFoundError:
            pass
        except OSError as error:
            self.warn(f"Cannot read a KV block in {self.path} ({error.strerror}). Recomputing it.")
        else:
            header, data = content[: HEADER.size].tobytes(), content[HEADER.size : -1]
            if is_own_file and size == self._file_bytes and header == block_header(name, data):
                self.last_used.setdefault(name, 0)
                return data
            self.warn(f"A KV block in {self.path} is damaged or foreign. Recomputing it.")
            if is_own_file and self.is_writer:
                self.remove(name)
        self.last_used.pop(name, None)
        return None

    def touch(self, name: bytes) -> bool:
        try:
            os.utime(self._file(name), ns=(now := time.time_ns(), now), follow_symlinks=False)
        except OSError:
            self.last_used.pop(name, None)
            return False
        self.last_used[name] = now / 1e9
        return True

    def write(self, name: bytes, data: Block) -> None:
        if self.touch(name) or not self.make_room():
            return
        self._room -= self._file_bytes
        unfinished = None
        try:
            descriptor, unfinished = tempfile.mkstemp(".tmp", f"{name.hex()}.", self.path)
            with open(descriptor, "wb") as file:
                file.write(block_header(name, data))
                file.write(data.data)
            os.replace(unfinished, self._file(name))
            self.touch(name)
        except OSError as error:
            self._fail(error)
            if unfinished:
                _remove(unfinished)

    def make_room(self) -> bool:
        """Evict LRU files. Other engines write too, so rescan after each 1/16 of the limit."""
        if self._room >= self._file_bytes and os.path.isdir(self.path):
            return True
        if time.monotonic() < self._retry_time:
            return False
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            if self.path.is_symlink() or self.path.stat().st_uid != os.getuid():
                raise PermissionError(0, "it is a link, or belongs to another user")
            files = self._list()
        except OSError as error:
            self._fail(error)
            return False
        self._room = max(self._max_bytes // 16, self._file_bytes)
        excess = sum(size for _, size, _ in files) + self._room - self._max_bytes
        kept = {}
        for used, size, filename in sorted(files):
            if excess > 0:
                _remove(self.path / filename)
                excess -= size
            elif filename.endswith(".kv"):
                kept[bytes.fromhex(filename[:-3])] = used / 1e9
        self.last_used = kept
        return True

    def remove(self, name: bytes) -> None:
        self.last_used.pop(name, None)
        _remove(self._file(name))

    def clear(self, identity: bytes) -> None:
        self.last_used = {}
        with contextlib.suppress(OSError):
            for _, _, filename in self._list():
                if filename.startswith(identity.hex()):
                    _remove(self.path / filename)

    def warn(self, message: str) -> None:
        """Log a warning, at most once a minute for each distinct message."""
        if (now := time.monotonic()) >= self._warnings.get(message, now):
            self._warnings[message] = now + 60
            logger.warning("%s", message)

    def _list(self) -> list[tuple[int, int, str]]:
        """The (mtime, size, name) of each block file, temporary files included."""
        files = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    facts = entry.stat(follow_symlinks=False)
                    if _BLOCK_FILE.fullmatch(entry.name) and stat.S_ISREG(facts.st_mode):
                        files.append((facts.st_mtime_ns, facts.st_size, entry.name))
        return files

    def _fail(self, error: OSError) -> None:
        self._room, self._retry_time = 0, time.monotonic() + RETRY_SECONDS
        self.warn(
            f"Cannot write KV blocks to {self.path} ({error.strerror}), so they will be "
            "recomputed. Free some space, lower max_disk_bytes, or choose another folder."
        )

    def _file(self, name: bytes) -> str:
        return f"{self.path}/{name.hex()}.kv"


def block_header(name: bytes, data: Block) -> bytes:
    checksum = xxhash.xxh3_128_digest(data.data)
    return HEADER.pack(b"MVLLM-KV", FORMAT_VERSION, data.nbytes, name, checksum)


def _open_nofollow(path: str, flags: int) -> int:
    """Open without following a symlink or blocking on a FIFO."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _remove(path: str | Path) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
