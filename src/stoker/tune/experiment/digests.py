"""Digests of settings and of folders."""

import dataclasses
import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from stoker.system.textfile import write_text

_WORTH_REMEMBERING = 1 << 24


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_plain).encode()).hexdigest()[:32]


def _plain(settings: Any) -> dict[str, Any]:
    """Without defaults, so that a setting which a later version adds redoes nothing."""
    fields = dataclasses.fields(settings)
    return {each.name: getattr(settings, each.name) for each in fields if getattr(settings, each.name) != each.default}


class FolderDigests:
    """By content. A large file is read again only if its inode, size or time has changed since `cache` noted them."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._known: dict[str, str] = {}
        with suppress(OSError, ValueError, TypeError):
            self._known = dict(json.loads(cache.read_bytes()))

    def of(self, folder: Path) -> str:
        """Of the files that are directly in it, and not hidden."""
        files = [each for each in folder.glob("[!.]*") if each.is_file()]
        return digest_of({each.name: self._of_file(each) for each in files})

    def _of_file(self, path: Path) -> str:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            stamp = f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"
            digest = self._known.get(stamp) or hashlib.file_digest(file, "sha256").hexdigest()
        if status.st_size >= _WORTH_REMEMBERING and stamp not in self._known:
            self._known[stamp] = digest
            write_text(self._cache, json.dumps(self._known))
        return digest
