"""Files and folders that appear whole or not at all, locks on them, and the ways to read them that need care."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from stoker.errors import ConfigError

_DESCRIPTORS = Path("/proc/self/fd")
_READING = os.O_RDONLY | os.O_NONBLOCK  # a named pipe must not hang the open


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure into one line that names `path`."""
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror or error}") from None


@dataclass(frozen=True)
class Draft:
    """A file that is not in its place yet. `path` opens it for reading meanwhile."""

    descriptor: int
    path: Path

    def write(self, offset: int, data: bytes | memoryview) -> None:
        """May be called from several threads at once."""
        write_at(self.descriptor, offset, data)


@contextmanager
def replacing(path: Path) -> Iterator[Draft]:
    """The draft takes `path`'s place if the block succeeds. On Linux it has no name, so even a kill leaves nothing."""
    hidden = path.with_name(f".{os.urandom(6).hex()}.partial")
    draft = _unnamed_draft(path.parent) or Draft(os.open(hidden, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666), hidden)
    try:
        yield draft
        with suppress(OSError):  # it may be new, or on a disk without modes
            shutil.copymode(path, draft.path)
        os.fsync(draft.descriptor)
        if draft.path != hidden:  # only with a descriptor does Python ask for the link to be followed
            os.link(draft.path, hidden, src_dir_fd=draft.descriptor)
        hidden.replace(path)
    finally:
        os.close(draft.descriptor)
        hidden.unlink(missing_ok=True)


def _unnamed_draft(folder: Path) -> Draft | None:
    if hasattr(os, "O_TMPFILE") and _DESCRIPTORS.is_dir():
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDWR | os.O_TMPFILE, 0o666)
            return Draft(descriptor, _DESCRIPTORS / str(descriptor))
    return None


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    """The file appears whole or not at all."""
    with writing(path):
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_bytes(data)
            return
        with replacing(path.resolve()) as draft:
            draft.write(0, data)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """As `replacing`. What a kill leaves is hidden beside `path`, and the next call clears it up."""
    scratch = path.with_name(f".{path.name}.partial")
    new, old = scratch / "new", scratch / "old"
    with holding(scratch):
        try:
            shutil.rmtree(new, ignore_errors=True)
            new.mkdir()
            yield new
            for each in filter(Path.is_file, new.rglob("*")):
                with each.open("rb") as file:
                    os.fsync(file.fileno())
            if path.exists():
                shutil.rmtree(old, ignore_errors=True)
                path.rename(old)
            new.rename(path)
        finally:
            if old.exists() and not path.exists():
                old.rename(path)
            shutil.rmtree(scratch)


def is_vacant(folder: Path) -> bool:
    """Whether it is absent, or holds only drafts that a kill left."""
    with writing(folder):
        return not folder.exists() or (folder.is_dir() and all(each.match(".*.partial") for each in folder.iterdir()))


def lock(descriptor: int, *, wait: bool = False, shared: bool = False) -> bool:
    """False if another has it. It lasts until the descriptor is closed, here and in every child that inherited it."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def try_lock(path: Path) -> BinaryIO | None:
    """The file, locked until it is closed."""
    if lock((file := path.open("ab")).fileno()):
        return file
    file.close()
    return None


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Makes the folder if need be, and keeps other runs out of it."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        if not lock(descriptor):
            raise ConfigError(f"another run is writing to {folder}")
        yield
    finally:
        os.close(descriptor)


def open_private(path: Path) -> int:
    """To read and write. If it is new, only its owner may."""
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def open_to_read(path: Path) -> int:
    return os.open(path, _READING)


@contextmanager
def opened_below(folder: Path, names: Sequence[str]) -> Iterator[int]:
    """A descriptor, reached from `folder` a name at a time and through no link."""
    with ExitStack() as opened:
        opened.callback(os.close, descriptor := open_to_read(folder))
        for name in names:
            opened.callback(os.close, descriptor := os.open(name, _READING | os.O_NOFOLLOW, dir_fd=descriptor))
        yield descriptor


def reopen_uncached(descriptor: int) -> int | None:
    """The same file, whatever its name now is, for aligned reads that bypass the page cache. None if it cannot be."""
    try:
        return os.open(_DESCRIPTORS / str(descriptor), os.O_RDONLY | os.O_DIRECT)
    except (AttributeError, OSError):
        return None


def drop_from_cache(descriptor: int, offset: int, size: int) -> None:
    with suppress(AttributeError, OSError):  # macOS takes no such advice
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


def read_at(descriptor: int, offset: int, into: memoryview) -> int:
    """Returns how many bytes came. May be called from several threads at once."""
    return os.preadv(descriptor, [into], offset)


def write_at(descriptor: int, offset: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written
