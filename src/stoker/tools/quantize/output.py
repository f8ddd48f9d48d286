"""A file that appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stoker.checkpoint.weight import Bytes
from stoker.errors import ConfigError
from stoker.planning.memory_plan import human


@dataclass(frozen=True)
class Draft:
    """`path` opens it for reading while it is being written."""

    descriptor: int
    path: Path

    def write(self, offset: int, data: Bytes) -> None:
        """May be called from several threads at once."""
        rest = np.ascontiguousarray(data).ravel().data
        while rest:
            written = os.pwrite(self.descriptor, rest, offset)
            rest, offset = rest[written:], offset + written


@contextmanager
def atomic_file(path: Path, size: int) -> Iterator[Draft]:
    """Takes `path`'s place if the block succeeds. On Linux the draft has no name, so even a kill leaves nothing."""
    hidden = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        if size > (free := shutil.disk_usage(path.parent).free):
            raise ConfigError(f"cannot write {path}: it needs {human(size)}, and its disk has {human(free)} free")
        draft = _unnamed_draft(path.parent) or Draft(os.open(hidden, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666), hidden)
        try:
            os.ftruncate(draft.descriptor, size)
            yield draft
            os.fsync(draft.descriptor)
            if draft.path != hidden:  # only with a descriptor does Python ask for the link to be followed
                os.link(draft.path, hidden, src_dir_fd=draft.descriptor)
            hidden.replace(path)
        finally:
            os.close(draft.descriptor)
            hidden.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def _unnamed_draft(folder: Path) -> Draft | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDWR | os.O_TMPFILE, 0o666)
            return Draft(descriptor, Path(f"/proc/self/fd/{descriptor}"))
    return None
