"""Where a release's files are kept: a folder, or S3."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

from obstore.exceptions import BaseError
from obstore.store import S3Store

from stoker.errors import ConfigError, StokerError
from stoker.fleet.release import Artifact, StoredFile

_CHUNK_BYTES = 16 * 2**20  # S3 takes 10,000 parts, so a file may have 156 GiB


class Artifacts(Protocol):
    """`open_artifacts(location)` gives the same store on another machine."""

    location: str

    def check(self) -> None:
        """Raises StokerError unless the store can be reached."""

    def put(self, prefix: str, path: str, source: Path, each_chunk: Callable[[], None]) -> StoredFile:
        """`each_chunk` may raise, to stop the copy."""

    def fetch(self, artifact: Artifact, cache: Path) -> Path:
        """A folder of its files, checked against their checksums. If they have to be copied, it is `cache`."""

    def delete(self, prefix: str) -> None: ...


def open_artifacts(location: str) -> Artifacts:
    if "://" not in location:
        return _Folder(Path(location).expanduser().absolute())
    parts = urlsplit(location)
    if parts.scheme != "s3" or not parts.netloc or "@" in parts.netloc or parts.query:
        raise ConfigError("artifacts must be a folder or s3://BUCKET/PREFIX, with credentials in AWS_* variables")
    return _Bucket(location, parts.netloc, parts.path.strip("/"))


class _Folder:
    def __init__(self, root: Path) -> None:
        self.location, self._root = str(root), root

    def check(self) -> None:
        with _explaining(f"use {self.location}"):
            self._root.mkdir(parents=True, exist_ok=True)

    def put(self, prefix: str, path: str, source: Path, each_chunk: Callable[[], None]) -> StoredFile:
        reading = _Reading(source, each_chunk)
        with _explaining(f"store {source} in {self.location}"):
            _write(self._root / prefix / path, reading)
        return reading.stored_as(path)

    def fetch(self, artifact: Artifact, cache: Path) -> Path:
        with _explaining(f"read {self.location}"):
            for file in artifact.files:
                _require_intact(self._root / artifact.prefix, file)
        return self._root / artifact.prefix

    def delete(self, prefix: str) -> None:
        with _explaining(f"delete {prefix} from {self.location}"):
            remove_folder(self._root / prefix)


class _Bucket:
    def __init__(self, location: str, bucket: str, prefix: str) -> None:
        self.location = location
        endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
        with _explaining(f"use {location}"):
            self._store = S3Store(
                bucket,
                prefix=prefix or None,
                # The default timeout, 30 s, is for the whole of a download.
                client_options={"allow_http": endpoint.startswith("http://"), "timeout": timedelta(hours=6)},
                retry_config={"max_retries": 5},
            )

    def check(self) -> None:
        with _explaining(f"use {self.location}"):
            self._store.list_with_delimiter()

    def put(self, prefix: str, path: str, source: Path, each_chunk: Callable[[], None]) -> StoredFile:
        reading = _Reading(source, each_chunk)
        with _explaining(f"store {source} in {self.location}"):
            content = b"".join(reading) if source.stat().st_size <= _CHUNK_BYTES else iter(reading)
            self._store.put(f"{prefix}/{path}", content, chunk_size=_CHUNK_BYTES, max_concurrency=4)
        return reading.stored_as(path)

    def fetch(self, artifact: Artifact, cache: Path) -> Path:
        for file in artifact.files:
            with _explaining(f"fetch {file.path} from {self.location}"):
                if not _is_intact(cache, file):
                    _write(cache / file.path, self._store.get(f"{artifact.prefix}/{file.path}").stream())
                    _require_intact(cache, file)
        return cache

    def delete(self, prefix: str) -> None:
        with _explaining(f"delete {prefix} from {self.location}"):
            if keys := [each["path"] for each in self._store.list(prefix).collect()]:
                self._store.delete(keys)


class _Reading:
    """A file's chunks. The checksum is of the very bytes that were given out."""

    def __init__(self, source: Path, each_chunk: Callable[[], None]) -> None:
        self._source, self._each_chunk, self._digest, self._size = source, each_chunk, hashlib.sha256(), 0

    def __iter__(self) -> Iterator[bytes]:
        with self._source.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                self._each_chunk()
                self._digest.update(chunk)
                self._size += len(chunk)
                yield chunk

    def stored_as(self, path: str) -> StoredFile:
        return StoredFile(path, self._size, self._digest.hexdigest())


def remove_folder(folder: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    """Not atomic, and need not be: nothing reads a file whose checksum does not match."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())


def _is_intact(folder: Path, file: StoredFile) -> bool:
    with suppress(FileNotFoundError), (folder / file.path).open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest() == file.sha256
    return False


def _require_intact(folder: Path, file: StoredFile) -> None:
    if not _is_intact(folder, file):
        raise StokerError(f"the stored {file.path} is missing, or does not match its checksum")


@contextmanager
def _explaining(action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, BaseError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n\nDebug source")[0]
        raise StokerError(f"cannot {action}: {' '.join(cause.split()):.400}") from None
