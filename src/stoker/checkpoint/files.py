"""Reading a model's files, so that every failure is one line that names the file."""

import json
import os
import stat
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from stoker.checkpoint.weight import Bytes
from stoker.errors import ModelError
from stoker.system.files import drop_from_cache, open_to_read, read_at, reopen_uncached

_LFS_POINTER = b"version https://git-lfs"
_LONGEST_CAUSE = 1000
_SECTOR = 4096  # what direct reads are aligned to


class _Reading(threading.local):
    uncached = False


_reading = _Reading()


@contextmanager
def uncached_reads() -> Iterator[None]:
    """What this thread reads meanwhile is not kept in the page cache, where it would crowd out other programs."""
    before, _reading.uncached = _reading.uncached, True
    try:
        yield
    finally:
        _reading.uncached = before


class ChangedFileError(ModelError):
    """A file was written to after it was opened, so what is read now would not go with what was read before."""


def model_error(source: object, cause: str) -> ModelError:
    """Causes quote names from the file, which may be of any length and hold line breaks or terminal escapes."""
    if len(cause) > _LONGEST_CAUSE:
        cause = f"{cause[: _LONGEST_CAUSE // 2]} ... {cause[-_LONGEST_CAUSE // 2 :]}"
    return ModelError("".join(c if c.isprintable() else ascii(c)[1:-1] for c in f"{source}: {cause}"))


class File:
    """An open file that threads may read at once. It closes when nothing refers to it.

    Reads are copies, since the pages of a mapping would count as resident beside the repacked weights.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.descriptor = open_to_read(path)
        except OSError as error:
            raise self.error(f"cannot be opened: {error.strerror}") from error
        weakref.finalize(self, os.close, self.descriptor)
        status = os.fstat(self.descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise self.error("is not a regular file")
        self.size, self._written = status.st_size, status.st_mtime_ns
        if self.size == 0:
            raise self.error("is empty")
        if self.read(0, min(self.size, len(_LFS_POINTER))).tobytes() == _LFS_POINTER:
            raise self.error("is a git-lfs pointer, not the file itself; run `git lfs pull`")

    def error(self, cause: str) -> ModelError:
        return model_error(self.path, cause)

    def require(self, end: int, what: str) -> None:
        if end > self.size:
            raise self.error(f"is truncated or corrupt: {what} runs past the end of its {self.size} bytes")

    def read(self, offset: int, size: int) -> Bytes:
        try:
            return self._read(offset, size)
        finally:  # afterwards, since it may change in the middle
            status = os.fstat(self.descriptor)
            if (status.st_size, status.st_mtime_ns) != (self.size, self._written):
                cut = "is truncated: it " if status.st_size < self.size else ""
                raise ChangedFileError(*self.error(f"{cut}has changed since the model was loaded; load it again").args)

    def _read(self, offset: int, size: int) -> Bytes:
        if not _reading.uncached:
            return self._read_buffered(offset, size)
        data = self._read_direct(offset, size)
        if data is None:
            data = self._read_buffered(offset, size)
            drop_from_cache(self.descriptor, offset, size)
        return data

    @cached_property
    def _direct(self) -> int | None:
        if (descriptor := reopen_uncached(self.descriptor)) is not None:
            weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _read_direct(self, offset: int, size: int) -> Bytes | None:
        """None if the file system cannot, or if the read fails: a buffered one then says why."""
        if self._direct is None:
            return None
        skip = offset % _SECTOR
        length = skip + size + -(skip + size) % _SECTOR
        memory = np.empty(length + _SECTOR, np.uint8)
        sectors = memory[-memory.ctypes.data % _SECTOR :][:length]
        with suppress(OSError):
            if read_at(self._direct, offset - skip, sectors.data) >= skip + size:
                data = sectors[skip : skip + size]
                return data.copy() if skip % 4 else data  # it may be viewed as floats
        return None

    def _read_buffered(self, offset: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        done = 0
        while done < size:
            try:
                count = read_at(self.descriptor, offset + done, data[done:].data)
            except OSError as error:
                raise self.error(f"cannot be read: {error.strerror}") from error
            if count == 0:
                raise self.error(f"is truncated: it ends before byte {offset + size}")
            done += count
        return data

    def text(self) -> str:
        try:
            return str(self.read(0, self.size).data, "utf-8-sig")
        except UnicodeDecodeError as error:
            raise self.error(f"is not UTF-8 text (byte {error.start})") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(File(path).text())
    except (ValueError, RecursionError) as error:
        raise model_error(path, f"is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise model_error(path, "must hold a JSON object")
    return value


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if os.path.lexists(path) else {}
