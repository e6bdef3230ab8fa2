"""ResultFile: the output of a batch, which is also all that is needed to resume it.

A row's id is `batch-2-JOB-ENGINE-KEY`: the format's version, the job's id (job.py), the device and
context length that the engine chose, and a digest of the request. Format 1 had
`batch-1-JOB-KEY`, with a digest of the model's name and some flags. Every later release must
resume both; tests/cli/batch/saved holds a file of each.

Which requests are done is kept in a temporary database on disk, so memory does not grow.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import sqlite3
import sys
from collections.abc import Iterator
from typing import IO, Any

from minivllm.cli.batch.job import Job
from minivllm.cli.batch.requests import RequestFile, Row, digest
from minivllm.output_file import OutputFile
from minivllm.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

_ID = re.compile(r"batch-(\d+)-(\w+)-(?:(\w+)-)?(\w+)")
_ROW_START = b'{"id": "batch-'
# No OutputFile signature: each line is checked as it is read, which gives a more exact error.
_ANY_CONTENT = b""
# JSON allows Unicode line breaks in a string, but readers that use str.splitlines split there.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_TABLES = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -1024;
    CREATE TABLE rows (line INTEGER PRIMARY KEY, digest, copy, key UNIQUE, name, start, failed);
    CREATE INDEX copies ON rows (digest, copy);
"""


class ResultFile:
    """Call `open`, then `begin` once the engine runs. Each checks the file before any change."""

    def __init__(self, path: str, requests: RequestFile) -> None:
        self.path, self._requests = path, requests
        self._cleanup = contextlib.ExitStack()
        self._db = self._cleanup.enter_context(contextlib.closing(sqlite3.connect("")))
        self._db.executescript(_TABLES)
        self.num_rows = self._index_requests()
        self._output = (
            None if path in ("-", "/dev/stdout") else OutputFile(path, "-o", _ANY_CONTENT)
        )
        self._is_stream = self._output is None or self._output.is_stream
        self._engine: str | None = None  # the ENGINE part of the result ids, once it is known
        self._num_format_1 = 0
        self._has_errors = False
        self._end: int | None = None  # the offset after the last whole row, until `_repair_end`

    def open(self, job: Job) -> None:
        self._job = job
        with self._explaining():
            if self._output is None:
                self._file: IO[bytes] = open(sys.stdout.fileno(), "wb", closefd=False)  # noqa: SIM115
            else:
                self._file = self._output.open()
            self._cleanup.callback(lambda: self._file.close())  # `_rewrite` may swap the file
            if not self._is_stream:
                self._index_results()
                if self._num_format_1 and self._engine is None:
                    self._check_format_1()

    def require_engine(self, device: str | None, max_model_len: int | None) -> None:
        """Refuse a device or context length that differs from the answers'. None is unknown."""
        if self._engine is None:
            return
        old_device, _, old_length = self._engine.partition("_")
        if (device or old_device, str(max_model_len or old_length)) != (old_device, old_length):
            raise ConfigError(
                f"{self.path} holds answers made with another device or context length. It is "
                f"unchanged. Pass --device {old_device} --max-model-len {old_length}, or choose "
                "another -o."
            )

    def begin(self, device: str, max_model_len: int) -> None:
        """Call this with the engine's final values, since free memory can decide the length."""
        self.require_engine(device, max_model_len)
        self._engine = f"{device}_{max_model_len}"
        if not self._is_stream:
            with self._explaining():
                self._repair_end()
                if self._has_errors:
                    self._rewrite("NOT failed")  # drop the error rows, so that they are retried

    @property
    def num_done(self) -> int:
        return self._count("start IS NOT NULL")

    @property
    def num_answers(self) -> int:
        return self._count("start IS NOT NULL AND NOT failed")

    @property
    def num_failed(self) -> int:
        return self._count("failed")

    def pending(self) -> Iterator[tuple[Row, str]]:
        """Each request without a result, and its key."""
        query, count = "SELECT key, start FROM rows WHERE line = ? AND digest = ?", 0
        for row in self._requests:
            if (found := self._db.execute(query, (row.line, row.digest)).fetchone()) is None:
                break
            count += 1
            if found[1] is None:
                yield row, found[0]
        if count != self.num_rows:
            raise ConfigError(f"{self._requests.path} changed while it was read. Run again.")

    def write(self, row: Row, key: str, status: int, body: Any, problem: str | None) -> None:
        self._job.require_unchanged()
        result = {
            "id": f"batch-2-{self._job.id}-{self._engine}-{key}",
            "custom_id": row.custom_id,
            "response": {"status_code": status, "request_id": key, "body": body},
            "error": problem
            and {"code": str(status), "message": f"Line {row.line}: {problem}", "line": row.line},
        }
        text = json.dumps(result, ensure_ascii=False).translate(_LINE_BREAKS)
        with self._explaining():
            start = 0 if self._is_stream else self._file.seek(0, os.SEEK_END)
            self._file.write(text.encode(errors="backslashreplace") + b"\n")
            self._file.flush()
        self._note(key, start, bool(problem))

    def finish(self) -> None:
        """Put the rows in the order of the requests."""
        query = "SELECT start FROM rows ORDER BY line"
        pairs = zip(
            self._db.execute(query), self._db.execute(f"{query} LIMIT -1 OFFSET 1"), strict=False
        )
        with self._explaining():
            if not self._is_stream:
                self._repair_end()
                os.fsync(self._file.fileno())
                if self._has_errors or any(earlier > later for earlier, later in pairs):
                    self._rewrite("1")

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a failed write has already been reported
            self._cleanup.close()

    def _index_requests(self) -> int:
        db, first_bad, has_good = self._db, None, False
        for row in self._requests:
            query = "SELECT coalesce(max(copy) + 1, 0) FROM rows WHERE digest = ?"
            (copy,) = db.execute(query, (row.digest,)).fetchone()
            name = None if row.problem else ascii(row.custom_id)
            values = (row.line, row.digest, copy, digest([row.digest, copy]), name)
            db.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, NULL, 0)", values)
            first_bad = first_bad or (row if row.problem else None)
            has_good = has_good or not row.problem
        if not has_good:
            cause = f"Line {first_bad.line}: {first_bad.problem}" if first_bad else "It is empty."
            raise ConfigError(f"{self._requests.path} holds no request. {cause}")
        query = "SELECT max(line) FROM rows WHERE name NOT NULL GROUP BY name HAVING count(*) > 1"
        if repeat := db.execute(query).fetchone():
            logger.warning("Line %d repeats an earlier custom_id. Every line is run.", *repeat)
        return self._count("1")

    def _index_results(self) -> None:
        """Record each row's offset. An error row whose request has since changed is dropped."""
        self._has_errors, self._num_format_1, end, unknown = False, 0, 0, 0
        self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            if text[-1:] != b"\n" and _is_cut_off(text, is_first=not end):
                break
            if text.strip():
                key, failed = self._read_result(number, text)
                self._has_errors |= failed
                if not self._note(key, end, failed):
                    unknown = unknown or number
                    if not failed:
                        raise self._unrelated(f"line {number} is not a new result of this batch")
            end += len(text)
        self._end = end
        if unknown and not self.num_done:
            raise self._unrelated(f"line {unknown} is not a result of this batch")

    def _repair_end(self) -> None:
        """Truncate a partly written last row, or add the line break that a whole one lacks."""
        if self._end is not None:
            if self._end < self._file.seek(0, os.SEEK_END):
                self._file.truncate(self._end)
            elif self._end and os.pread(self._file.fileno(), 1, self._end - 1) != b"\n":
                self._file.write(b"\n")
                self._file.flush()
        self._end = None

    def _read_result(self, number: int, text: bytes) -> tuple[str, bool]:
        try:
            result = json.loads(text)
            version, job, engine, key = _ID.findall(result["id"])[0]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise self._unrelated(f"line {number} was not written by run-batch") from None
        if version not in ("1", "2"):
            raise self._unrelated("a newer minivllm wrote it")
        if result.get("error") is not None:  # a failed row is retried, whichever job wrote it
            return key, True
        if version == "1":
            if job != self._job.format_1_id:
                raise self._unrelated("it holds answers of another model, or of other flags")
            self._num_format_1 += 1
        elif job != self._job.id:
            raise self._unrelated(f"it holds answers made with {self._job.difference_from(job)}")
        elif self._engine not in (None, engine):
            raise self._unrelated(f"line {number} is of another device or context length")
        else:
            self._engine = engine
        return key, False

    def _check_format_1(self) -> None:
        """Format 1's ids do not cover the model's content, so compare the files' mtimes.

        From the first answer in format 2 on, that answer's id guards the file.
        """
        if newer := self._job.file_newer_than(os.fstat(self._file.fileno()).st_mtime):
            raise ConfigError(
                f"{newer} changed after {self.path} was written, so its answers may be another "
                "model's. It is unchanged. Choose another -o, or if the content is the same as "
                f"then, run `touch {self.path}` and resume."
            )
        logger.warning(
            "The %d answers in %s are in format 1, which records only the model's name and some "
            "flags. They are kept, and their ids begin with batch-1.",
            *(self._num_format_1, self.path),
        )

    def _rewrite(self, condition: str) -> None:
        """Atomically keep only the rows that meet this SQL condition, in request order."""
        query = f"SELECT start FROM rows WHERE start NOT NULL AND {condition} ORDER BY line"

        def rows() -> Iterator[bytes]:
            for (start,) in self._db.execute(query):
                self._file.seek(start)
                yield self._file.readline()

        assert self._output is not None
        try:
            new = self._output.rewrite(rows())
        except OSError as error:  # a file mounted alone into a container cannot be replaced
            logger.warning("Cannot replace %s, so its rows stay as they are: %s", self.path, error)
            return
        self._file.close()
        self._file = new
        if condition != "1":
            self._db.execute("UPDATE rows SET start = NULL, failed = 0")
            self._index_results()
            self._end = None

    def _note(self, key: str, start: int, failed: bool) -> bool:
        query = "UPDATE rows SET start = ?, failed = ? WHERE key = ? AND start IS NULL"
        return self._db.execute(query, (start, failed, key)).rowcount == 1

    def _count(self, condition: str) -> int:
        return self._db.execute(f"SELECT count(*) FROM rows WHERE {condition}").fetchone()[0]

    def _unrelated(self, cause: str) -> ConfigError:
        return ConfigError(
            f"{self.path} exists, and {cause}. It is unchanged. Choose another -o, or delete it."
        )

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(
                f"Cannot write {self.path}: {error.strerror}. Fix that, and run again to resume."
            ) from error


def _is_cut_off(text: bytes, is_first: bool) -> bool:
    """Whether a last line without a line break is a row that was being written at a kill."""
    head = text.rstrip(b"\0")[: len(_ROW_START)]  # a power cut may leave trailing zero bytes
    if head != _ROW_START:
        return not is_first and _ROW_START.startswith(head)
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return True
    return False  # an editor may save a whole last row without its line break
