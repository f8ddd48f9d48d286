"""The disk cache's folder: checksummed entries, bounded in size and in bytes written a day, that servers may share."""

import logging
import os
import shutil
import struct
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import platformdirs

from stoker.system.files import lock, open_private, open_to_read, read_at, replacing, write_at, writing
from stoker.system.memory import Bytes

log = logging.getLogger("stoker")

_HEADER = struct.Struct("<8sI")  # the format and its version; a checksum of the file's name and the rest
_FORMAT = b"stoker\x00\x01"
_LEDGER, _LEDGER_FIELDS = "ledger", struct.Struct("<3Q")  # the day, the bytes written on it, and the bytes held
_FILLS_A_DAY = 8
_SHARE_OF_FREE = 0.25
_KEPT_WHEN_FULL = 0.9  # so that the folder is listed once for many writes
_KEY_SECONDS = 2.0


def cache_folder() -> Path:
    return platformdirs.user_cache_path("stoker") / "prefixes"


def make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)


def size_bound(folder: Path, size: int, held: int | None = None) -> int:
    """`size`, or less on a small disk."""
    held = sum(each.st_size for _, each in _entries(folder)) if held is None else held
    return min(size, int(_SHARE_OF_FREE * (shutil.disk_usage(folder).free + held)))


def erase(folder: Path) -> None:
    """Every model's entries."""
    if folder.exists():
        with writing(folder), _locked(folder):
            _shrink(folder, 0)


class Store:
    """One model's entries. They are written on a thread of its own, and a failure loses only them.

    `key` names all that the entries' bytes depend on. It may read the weights, so it runs there too, once needed.
    """

    def __init__(self, folder: Path, size: int, key: Callable[[], str]) -> None:
        self.folder, self.size = folder, size
        self._find_key, self._key, self._keyed = key, "", threading.Event()
        self._queued: dict[str, Bytes] = {}
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._taken = self._done = 0  # bytes; each has one thread that adds to it
        self._warned: set[str] = set()

    @property
    def backlog(self) -> int:
        return self._taken - self._done

    def open(self) -> None:
        """Until the key is known, nothing is found. That is slow only for weights that were never read before."""
        if not self._thread:
            self._thread = threading.Thread(target=self._serve, name="stoker-disk-cache", daemon=True)
            self._thread.start()
            self._keyed.wait(_KEY_SECONDS)

    def __contains__(self, name: str) -> bool:
        return name in self._queued or os.path.exists(self._path(name))

    def read(self, name: str, size: int) -> Bytes | None:
        """A damaged entry is deleted, so that it can be written again."""
        if (queued := self._queued.get(name)) is not None:
            return queued
        path, stored = self._path(name), np.empty(_HEADER.size + size + 1, np.uint8)
        with suppress(OSError):
            with open(open_to_read(path), "rb", buffering=0) as file:
                whole = read_at(file.fileno(), 0, stored.data) == len(stored) - 1
            data = stored[_HEADER.size : -1]
            if whole and stored[: _HEADER.size].tobytes() == _header(path, data):
                return data
        with suppress(OSError):
            path.unlink()
        return None

    def put(self, name: str, data: Bytes, used_ns: int) -> None:
        """Those that were used longest ago are deleted first."""
        self._queued[name] = data
        self._taken += data.nbytes
        self._jobs.put(partial(self._write, name, data, used_ns))

    def touch(self, used_ns: Mapping[str, int]) -> None:
        self._jobs.put(partial(self._touch, used_ns))

    def forget_queued(self) -> None:
        """A write that has begun holds the folder's lock, so an `erase` after this leaves nothing."""
        self._queued.clear()

    def close(self, seconds: float) -> None:
        """Writes what it can in that time."""
        self._jobs.put(None)
        if self._thread and self._keyed.is_set():
            self._thread.join(seconds)
        self.forget_queued()

    def _path(self, name: str) -> Path:
        return self.folder / f"{self._key}-{name}"

    def _serve(self) -> None:
        self._key = self._find_key()
        self._keyed.set()
        while job := self._jobs.get():
            try:
                job()
            except OSError as error:
                self._warn(f"The disk cache at {self.folder} cannot be written: {error.strerror}")
            del job

    def _touch(self, used_ns: Mapping[str, int]) -> None:
        for name, moment in used_ns.items():
            with suppress(FileNotFoundError):
                os.utime(self._path(name), ns=(moment, moment))

    def _write(self, name: str, data: Bytes, used_ns: int) -> None:
        path = self._path(name)
        try:
            make_private(self.folder)
            with _locked(self.folder) as ledger:
                if name in self._queued and not path.exists() and self._charge(ledger, _HEADER.size + data.nbytes):
                    with replacing(path) as draft:
                        os.fchmod(draft.descriptor, 0o600)
                        draft.write(0, _header(path, data))
                        draft.write(_HEADER.size, data.data)
                        os.utime(draft.descriptor, ns=(used_ns, used_ns))
        finally:
            self._queued.pop(name, None)
            self._done += data.nbytes

    def _charge(self, ledger: "_Ledger", size: int) -> bool:
        """Before the write, so that a kill can only leave too high a count, which the next listing mends."""
        if ledger.written + size > _FILLS_A_DAY * self.size:
            self._warn("The disk cache has been written as much as it may be today, so it takes nothing new.")
            return False
        if ledger.held + size > size_bound(self.folder, self.size, ledger.held):
            room = int(_KEPT_WHEN_FULL * size_bound(self.folder, self.size)) - size
            if room < 0:
                return False
            ledger.held = _shrink(self.folder, room)
        ledger.written += size
        ledger.held += size
        write_at(ledger.descriptor, 0, _LEDGER_FIELDS.pack(ledger.day, ledger.written, ledger.held))
        return True

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s", text)


@dataclass
class _Ledger:
    """The counts of all servers on one folder. Its lock is the folder's."""

    descriptor: int
    day: int
    written: int
    held: int


@contextmanager
def _locked(folder: Path) -> Iterator[_Ledger]:
    descriptor, today = open_private(folder / _LEDGER), int(time.time() // 86400)
    try:
        lock(descriptor, wait=True)
        if len(stored := os.read(descriptor, _LEDGER_FIELDS.size)) == _LEDGER_FIELDS.size:
            day, written, held = _LEDGER_FIELDS.unpack(stored)
        else:
            day, written, held = today, 0, sum(each.st_size for _, each in _entries(folder))
        yield _Ledger(descriptor, today, written if day == today else 0, held)
    finally:
        os.close(descriptor)


def _header(path: Path, data: Bytes) -> bytes:
    return _HEADER.pack(_FORMAT, zlib.crc32(data.data, zlib.crc32(path.name.encode())))


def _entries(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    with os.scandir(folder) as listing:
        for each in listing:
            with suppress(FileNotFoundError):
                if each.name != _LEDGER and not each.is_dir(follow_symlinks=False):
                    yield each.path, each.stat(follow_symlinks=False)


def _shrink(folder: Path, most: int) -> int:
    """Returns the bytes that are left."""
    held, full = 0, not most
    for path, status in sorted(_entries(folder), key=lambda entry: -entry[1].st_mtime_ns):
        if full := full or held + status.st_size > most:
            Path(path).unlink(missing_ok=True)
        else:
            held += status.st_size
    return held
