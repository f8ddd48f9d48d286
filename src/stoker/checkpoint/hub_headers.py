"""A hub model's headers without its weights, as sparse files of the full size."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from huggingface_hub import get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from stoker.checkpoint.files import File, model_error
from stoker.checkpoint.gguf.header import read_header
from stoker.checkpoint.hollow import decides_structure
from stoker.checkpoint.hub import Repository
from stoker.checkpoint.safetensors import read_entries
from stoker.errors import ModelError

_FIRST_GGUF_READ = 1 << 16
_LARGEST_READ = 1 << 28
_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class RepositoryHeaders(Repository):
    """Writes to `scratch`, and leaves the hub's cache as it is."""

    scratch: Path

    def _download(self, names: list[str], commit: str | None) -> Path:
        try:
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(partial(self._sketch, commit), (name for name in names if name != "tokenizer.json")))
        except ModelError:
            raise
        except Exception as error:
            raise self._failure(error) from error
        return self.scratch

    def _sketch(self, commit: str | None, name: str) -> None:
        path, cached = self.scratch / name, self._cached_snapshot()
        if not path.resolve().is_relative_to(self.scratch.resolve()):
            raise model_error(self.id, f"has a file outside its own folder: {name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if cached and cached.name == commit and (cached / name).is_file():
            path.symlink_to(cached / name)
            return
        path.touch()
        copy = partial(self._copy, hf_hub_url(self.id, name, revision=commit), path)
        if name.endswith(".safetensors"):
            size = copy(0, 8)
            copy(8, 8 + int.from_bytes(path.read_bytes(), "little"))
            os.truncate(path, size)
            entries = {entry.name: entry for entry in read_entries(File(path))}
            for entry in entries.values():
                if decides_structure(entry.name, entries):
                    copy(entry.offset, entry.offset + (entry.size or 0))
        elif name.lower().endswith(".gguf"):
            size = copy(0, _FIRST_GGUF_READ)
            while (held := path.stat().st_size) < min(size, _LARGEST_READ) and not _holds_gguf_header(path):
                copy(held, 2 * held)
            os.truncate(path, size)
        else:
            copy(0, _LARGEST_READ)

    def _copy(self, url: str, path: Path, start: int, stop: int) -> int:
        """Writes that part of the file in its place, and returns the size of the whole."""
        stop = min(stop, start + _LARGEST_READ)
        with self._stream(url, start, stop) as (blocks, at, size), path.open("r+b") as file:
            file.seek(at)
            for block in blocks:
                file.write(block[: stop - file.tell()])
                if file.tell() >= stop:
                    break
        return size

    @contextmanager
    def _stream(self, url: str, start: int, stop: int) -> Iterator[tuple[Iterator[bytes], int, int]]:
        """Its bytes, where they start, and the file's size. A mirror may ignore the range."""
        headers = build_hf_headers(token=self.token) | {
            "Range": f"bytes={start}-{stop - 1}",
            "Accept-Encoding": "identity",
        }
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
        ) as reply:
            hf_raise_for_status(reply)
            if reply.status_code == 206:
                yield reply.iter_bytes(), start, int(reply.headers["Content-Range"].rpartition("/")[2])
            else:
                yield reply.iter_bytes(), 0, int(reply.headers.get("Content-Length", 0))


def _holds_gguf_header(path: Path) -> bool:
    try:
        read_header(File(path))
    except ModelError as error:
        if "runs past the end" not in str(error):
            raise
        return False
    return True
