"""Locks on a model's files, by which a removal knows that some process has the model loaded. They write nothing."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from stoker.checkpoint.selection import ADAPTER_CONFIG, CONFIG
from stoker.errors import ModelError
from stoker.system.files import lock, open_to_read


class InUseError(ModelError):
    """A model cannot be removed yet."""


def lease(models: Iterable[Path], *, to_remove: str | None = None) -> ExitStack:
    """Of GGUF files and folders, until it is closed. A load never fails for want of one, but a removal does."""
    # Not a folder itself, which a run that writes there locks. Several commits may link to one file.
    files = (each for path in models for each in ((path / CONFIG, path / ADAPTER_CONFIG) if path.is_dir() else (path,)))
    with ExitStack() as held:
        for file in {each.resolve() for each in files}:
            with suppress(OSError):  # it is not there, or its file system has no locks
                held.callback(os.close, descriptor := open_to_read(file))
                if not lock(descriptor, shared=not to_remove) and to_remove:
                    raise InUseError(f"{to_remove} is in use; unload it, or stop the program that has it loaded")
        return held.pop_all()
