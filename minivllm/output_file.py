"""OutputFile: the one way to write a file that a user keeps.

It never overwrites an input, another output, or a file that the same kind of command did not
write. A file is recognised by its content, so symlinks and hard links make no difference.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

from minivllm.protocol.errors import ConfigError

_SEARCHED_BYTES = 1 << 20  # how much of an existing file is searched for the signature
_Place = str | os.PathLike[str] | int  # a path or a file descriptor


class OutputFile:
    """The constructor checks the path and writes nothing, so a bad path fails before any work.

    `flag` names the file in errors. `signature` is a regex that is found in every file of this
    kind; an existing file must match it or be empty. None keeps any existing file, and takes the
    next free name: use that for a name that the user did not choose.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        flag: str,
        signature: bytes | None,
        *,
        make_folder: bool = False,
    ) -> None:
        self.path, self._flag, self._signature = Path(path).expanduser(), flag, signature
        with self.explain_errors():
            if make_folder:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.path.is_dir():
                raise self._error("it is a folder")
            # A pipe or a device, such as /dev/null, has no content that could be lost.
            self.is_stream = self.path.exists() and not self.path.is_file()
            # Writing through a symlink replaces its target, and keeps the link.
            self._real_path = self.path if self.is_stream else Path(os.path.realpath(self.path))
            self._seen = None if signature is None else _stamp(self._real_path)
            if not self._real_path.parent.is_dir():
                raise self._error("its folder does not exist")
            if not os.access(self._real_path if self._seen else self._real_path.parent, os.W_OK):
                raise self._error("it may not be written")
            if self._seen and not self.is_stream:
                for stream, number in (("standard output", 1), ("standard error", 2)):
                    require_distinct({flag: self.path, stream: number})
                with self._real_path.open("rb") as file:
                    self._require_signature(file)

    def write(self, data: bytes) -> None:
        """Replace the content atomically.

        If another program has written the file in the meantime, both results are kept: `data`
        goes to the next free name, which `path` then holds.
        """
        with self.explain_errors():
            if self.is_stream:
                self.path.write_bytes(data)
                return
            if self._seen and not os.access(self._real_path.parent, os.W_OK):
                self._write_in_place(data)
            else:
                with self._temporary([data]) as (file, temporary), file:
                    if self._seen is None or self._seen != _stamp(self._real_path):
                        self._claim_free_name()
                    try:
                        os.replace(temporary, self._real_path)
                    except OSError as error:
                        if error.errno != errno.EBUSY:  # a bind-mounted file gives EBUSY
                            raise
                        self._write_in_place(data)
            self._seen = _stamp(self._real_path)

    def append_line(self, line: bytes) -> None:
        """Add a whole line, or nothing. Waits for other programs that append."""
        if self.is_stream:
            self.write(line + b"\n")
            return
        with self.explain_errors(), self.open(wait=True) as file:
            size = file.seek(0, os.SEEK_END)
            is_unfinished = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            data = (b"\n" if is_unfinished else b"") + line + b"\n"
            try:
                while data:  # write unbuffered, so that nothing is left to flush after a failure
                    data = data[os.write(file.fileno(), data) :]
            except OSError:
                os.ftruncate(file.fileno(), size)
                raise

    def open(self, *, wait: bool = False) -> IO[bytes]:
        """Open the file to grow it in place. It keeps its content, and is locked until closed."""
        with self.explain_errors(), contextlib.ExitStack() as cleanup:
            if self.is_stream:
                return self.path.open("wb")
            file = cleanup.enter_context(open(self._real_path, "r+b", opener=_create))
            if not _lock(file, self._real_path, wait):
                raise ConfigError(
                    f"Another minivllm is writing {self.path}. Wait for it, end it, or choose "
                    f"another {self._flag}."
                )
            self._require_signature(file)
            cleanup.pop_all()
            return file

    def rewrite(self, chunks: Iterable[bytes]) -> IO[bytes]:
        """Atomically replace a file that `open` returned, and return the new one, also locked."""
        with self._temporary(chunks) as (file, temporary):
            _lock(file, temporary, wait=False)
            os.replace(temporary, self._real_path)
            return file

    @contextlib.contextmanager
    def explain_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._error(error.strerror) from error

    @contextlib.contextmanager
    def _temporary(self, chunks: Iterable[bytes]) -> Iterator[tuple[IO[bytes], Path]]:
        """A synced temporary file beside the output, with its permissions. Open on success."""
        path = self._real_path.with_name(f".{self._real_path.name[:50]}.{secrets.token_hex(6)}")
        with contextlib.ExitStack() as on_error:
            file = on_error.enter_context(path.open("x+b"))
            try:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(self._real_path, path)
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
                yield file, path
            finally:
                path.unlink(missing_ok=True)
            on_error.pop_all()

    def _write_in_place(self, data: bytes) -> None:
        """Write without a rename. Space is reserved first, so a full disk loses nothing."""
        with self.open() as file:
            if (missing := len(data) - file.seek(0, os.SEEK_END)) > 0:
                file.write(b"\n" * missing)
            file.seek(0)
            file.write(data)
            file.truncate()

    def _claim_free_name(self) -> None:
        """Create name.json, or else name-2.json and so on. O_EXCL makes that safe in a race."""
        stem, suffix = self._real_path.stem, self._real_path.suffix
        for number in itertools.count(2):
            try:
                self._real_path.touch(exist_ok=False)
                return
            except FileExistsError:
                self.path = self._real_path = self._real_path.with_name(f"{stem}-{number}{suffix}")

    def _require_signature(self, file: IO[bytes]) -> None:
        head = os.pread(file.fileno(), _SEARCHED_BYTES, 0)
        if head and not (self._signature is not None and re.search(self._signature, head)):
            raise ConfigError(
                f"{self.path} exists, and {self._flag} did not write it. It is unchanged. "
                f"Choose another {self._flag}, or delete the file."
            )

    def _error(self, cause: str | None) -> ConfigError:
        return ConfigError(
            f"Cannot write {self._flag} {self.path}: {cause}. Fix that, or choose another file."
        )


def require_distinct(files: Mapping[str, _Place | None]) -> None:
    """Refuse a command if two of its files are the same. The keys name them in the error."""
    names: dict[object, str] = {}
    for name, place in files.items():
        if place is None or (identity := _file_identity(place)) is None:
            continue
        if (first := names.setdefault(identity, name)) != name:
            raise ConfigError(
                f"{first} and {name} are the same file, so one would overwrite the other. "
                "Give each its own file."
            )


def _file_identity(place: _Place) -> object:
    """A key that all links to a file share, even before it exists. None for a pipe or device."""
    place = place if isinstance(place, int) else os.path.expanduser(place)
    try:
        status = os.stat(place)
    except OSError:
        return None if isinstance(place, int) else os.path.realpath(place)
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _create(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


def _lock(file: IO[bytes], path: Path, wait: bool) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # the file system has no locks
        return True
    return os.path.samestat(os.fstat(file.fileno()), path.stat())  # the file may have been replaced
