"""Downloading a model into the hub's cache so that nothing is lost to a kill, with word of how far it is."""

# The hub's client starts a file again after a kill, so it only gets to link the finished blobs.
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from stoker.checkpoint.hub import Repository, RepositoryHeaders
from stoker.checkpoint.hub_name import NoSuchModelError
from stoker.checkpoint.selection import is_adapter, list_folder
from stoker.config.schema import human
from stoker.errors import ModelError, StokerError
from stoker.system.files import writing

_LONGEST_RANGE = 1 << 32  # the hub refuses to send over 50 GB at once


class PullError(StokerError):
    """No ModelError, for which a load would go on without a projector."""


class Blob(NamedTuple):
    """A file of a repository. `digest` is a SHA-256 for a large one."""

    name: str
    digest: str
    size: int


Report = Callable[[Blob, int], None]
"""Takes a file, and how many of its bytes are there. It may raise PullError, to stop."""


class _Online(Repository):
    def _from_cache(self, quant: str | None, adapter: bool, reason: str) -> Path:
        raise PullError(f"{self.id} cannot be pulled, since {reason}")


class _Headers(_Online, RepositoryHeaders):
    pass


@dataclass(frozen=True)
class Pull(_Online):
    report: Report

    def run(self, quant: str | None, offline: bool, check: Callable[[Path], None]) -> Path:
        """`check` first gets a copy that has only the model's headers, and may raise ModelError."""
        with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as scratch:
            try:
                path = _Headers(self.id, self.revision, self.token, Path(scratch)).fetch(quant, offline=offline)
                if not is_adapter(list_folder(path)):
                    check(path)
            except NoSuchModelError:
                cause = "is not a model on Hugging Face, where names are owner/name; if it is private, set HF_TOKEN"
                raise NoSuchModelError.of(self.id, cause) from None
            except ModelError as error:
                raise ModelError(str(error).replace(scratch, self.id)) from None
            quant = path.relative_to(scratch).as_posix() if path.is_file() else None
        return self.fetch(quant, offline=False)

    def _download(self, names: list[str], commit: str | None) -> Path:
        revision = commit or self.revision
        snapshot = self.root / "snapshots" / revision
        names = [name for name in names if not (snapshot / name).is_file()]
        try:
            blobs = [self._describe(name, revision) for name in names]
            self._check_room(blobs)
            for blob in blobs:
                self._fetch(blob, revision)
            # A model counts as whole once its weights are linked, so they come last.
            for name in sorted(names, key=lambda name: "/" not in name and name.endswith(".safetensors")):
                hf_hub_download(self.id, name, revision=revision, token=self.token)
        except StokerError:
            raise
        except Exception as error:
            raise PullError(str(self._failure(error))) from error
        return snapshot

    def _describe(self, name: str, revision: str) -> Blob:
        found = get_hf_file_metadata(hf_hub_url(self.id, name, revision=revision), token=self.token)
        if found.size is None or not re.fullmatch(r"[\w-]+", found.etag or ""):
            raise PullError(f"{self.id}: the hub does not give the size and digest of {name!r}")
        return Blob(name, str(found.etag), found.size)

    def _paths(self, blob: Blob) -> tuple[Path, Path]:
        """Where it belongs, and where it grows."""
        return self.root / "blobs" / blob.digest, self.root / "blobs" / f"{blob.digest}.incomplete"

    def _check_room(self, blobs: list[Blob]) -> None:
        with writing(self.root):
            for folder in ("blobs", "snapshots"):
                (self.root / folder).mkdir(parents=True, exist_ok=True)
            held = (next((path.stat().st_size for path in self._paths(each) if path.exists()), 0) for each in blobs)
            needed, free = sum(each.size for each in blobs) - sum(held), shutil.disk_usage(self.root).free
        if needed > free:
            raise PullError(f"{self.id} needs {human(needed)} more, and {self.root.parent} has {human(free)} free")

    def _fetch(self, blob: Blob, revision: str) -> None:
        whole, partial = self._paths(blob)
        lock = self.root.parent / ".locks" / self.root.name / f"{blob.digest}.lock"  # the client's own
        with writing(whole):
            lock.parent.mkdir(parents=True, exist_ok=True)
            with WeakFileLock(lock):
                if not whole.exists():
                    with partial.open("ab") as file:
                        while (held := file.tell()) < blob.size:
                            self._append(blob, revision, file, held)
                        os.fsync(file.fileno())
                    if not _is_sound(blob, partial):
                        partial.unlink()
                        raise PullError(f"{self.id}: {blob.name!r} came damaged; pull it again")
                    partial.rename(whole)
                partial.unlink(missing_ok=True)
        self.report(blob, blob.size)

    def _append(self, blob: Blob, revision: str, file: BinaryIO, held: int) -> None:
        """At least one more byte. A connection that breaks after that is no failure."""
        self.report(blob, held)
        url = hf_hub_url(self.id, blob.name, revision=revision)
        try:
            with self._stream(url, held, min(blob.size, held + _LONGEST_RANGE)) as (blocks, at, _):
                for block in blocks:
                    with writing(self.root.parent):
                        file.write(block[file.tell() - at :])
                        file.flush()
                    at += len(block)
                    self.report(blob, file.tell())
        except StokerError:
            raise
        except Exception:
            if file.tell() == held:
                raise
        if file.tell() == held:
            raise PullError(f"{self.id}: the hub sent too little of {blob.name!r}; pull it again")


def unfinished(repository: str) -> list[Path]:
    """The files that pulls of it have begun."""
    return list(Repository(repository, "main", None).root.glob("blobs/*.incomplete"))


def _is_sound(blob: Blob, path: Path) -> bool:
    if len(blob.digest) != 64:
        return path.stat().st_size == blob.size
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == blob.digest
