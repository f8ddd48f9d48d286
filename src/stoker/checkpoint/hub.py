"""Bringing a model's files from the Hugging Face hub, or only their headers."""

import glob
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, RepoFile, constants, errors, get_session, hf_hub_url, snapshot_download
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from stoker.checkpoint import selection
from stoker.checkpoint.files import File, model_error
from stoker.checkpoint.gguf.header import read_header
from stoker.checkpoint.gguf.residence import resident_share
from stoker.checkpoint.hollow import decides_structure
from stoker.checkpoint.hub_name import NoSuchModelError
from stoker.checkpoint.safetensors import read_entries
from stoker.checkpoint.sentence import module_files
from stoker.config.schema import human
from stoker.errors import ConfigError, ModelError
from stoker.system.files import write_bytes
from stoker.system.resources import memory_limit

logger = logging.getLogger(__name__)
_LISTING_TIMEOUT_SECONDS = 10
_TOKEN_HINT = "set HF_TOKEN or run `hf auth login`"
_FIRST_GGUF_READ = 1 << 16
_LARGEST_READ = 1 << 28
_TIMEOUT_SECONDS = 30


def download_folder() -> Path:
    """The hub's cache, or the nearest folder above it if nothing has been downloaded yet."""
    cache = Path(constants.HF_HUB_CACHE).absolute()
    return next(folder for folder in (cache, *cache.parents) if os.path.isdir(folder))


def cached_ids() -> list[str]:
    snapshots = sorted(Path(constants.HF_HUB_CACHE).expanduser().glob("models--*/snapshots"))
    return [each.parent.name.removeprefix("models--").replace("--", "/") for each in snapshots]


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str
    token: str | None = field(repr=False)

    def fetch(self, quant: str | None, *, offline: bool, adapter: bool = False) -> Path:
        """The model's or adapter's folder, or the first part of a GGUF file. With `adapter`, nothing else will do."""
        if offline or constants.HF_HUB_OFFLINE:
            return self._from_cache(quant, adapter, "offline mode is on")
        try:
            info = HfApi(token=self.token).model_info(self.id, revision=self.revision, timeout=_LISTING_TIMEOUT_SECONDS)
        except Exception as error:  # the client's transport errors differ between its versions
            if refusal := self._refusal(error):
                raise refusal from error
            reason = f"the hub cannot be reached ({_describe(error)})"
            path = self._from_cache(quant, adapter, reason)
            logger.warning("%s: %s; using the cached copy", self.id, reason)
            return path
        path = self._choose({file.rfilename for file in info.siblings or ()}, info.sha, quant, adapter)
        self._remember(info.sha)
        return path

    def snapshots(self) -> list[tuple[str, Path]]:
        """Those in the cache, each with the branch or tag that leads to it. `main` may have several, the best first."""
        references = sorted(each for each in (self.root / "refs").rglob("*") if each.is_file())
        names = (each.relative_to(self.root / "refs").as_posix() for each in references)
        named = [(name, folder) for name in names if (folder := replace(self, revision=name)._cached_snapshot())]
        return [*named, *(("main", folder) for folder in self._left_behind())]

    def _choose(self, names: set[str], commit: str | None, quant: str | None, adapter: bool) -> Path:
        if adapter or (quant is None and selection.is_adapter(names)):
            selection.require_adapter(names, self.id)
            own_tokenizer = ["tokenizer.json"] if selection.POINTER_HEAD in names else []
            wanted = [name for name in (*selection.ADAPTER_FILES, *own_tokenizer) if name in names]
            return self._download(wanted, commit)
        best = partial(_best, self.id, partial(self._sizes, commit), partial(self._resident_share, commit))
        if gguf := selection.choose_gguf(names, quant, self.id, best):
            folder = self._download(selection.gguf_parts(gguf), commit)
            sides = {"images need": selection.projector_for, "speeds replies up": selection.drafter_for}
            for use, side in ((use, side) for use, find in sides.items() if (side := find(names, gguf))):
                try:
                    self._download([side], commit)
                except ModelError as error:  # the cache may be read-only, and the model is whole without it
                    logger.warning("%s; going on without %s, which %s", error, side, use)
            return folder / gguf
        selection.require_safetensors_model(names, self.id)
        folder = self._download([name for name in selection.SIDE_FILES if name in names], commit)
        modules = [name for name in module_files(folder) if name in names]
        return self._download([*selection.choose_shards(names, folder), *modules], commit)

    def _sizes(self, commit: str | None) -> dict[str, int]:
        try:
            entries = HfApi(token=self.token).list_repo_tree(self.id, recursive=True, revision=commit or self.revision)
            return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
        except Exception as error:
            raise self._failure(error) from error

    def _resident_share(self, commit: str | None, models: list[str]) -> float:
        """From the headers of one of them, which is a cached one if there is any."""
        cached = self.root / "snapshots" / str(commit)
        model = min(models, key=lambda name: not (cached / name).is_file())
        with tempfile.TemporaryDirectory() as scratch, suppress(ModelError):  # the download will tell what is wrong
            headers = RepositoryHeaders(self.id, self.revision, self.token, Path(scratch))
            return resident_share(headers._download(selection.gguf_parts(model), commit) / model)
        return 1.0

    def _remember(self, commit: str | None) -> None:
        """Only now that the snapshot is whole. The client would move the branch before it downloads anything."""
        reference, cached = self.root / "refs" / self.revision, self._cached_snapshot()
        if commit and not (cached and cached.name == commit) and ".." not in reference.parts:
            with suppress(OSError, ConfigError):  # the cache may be read-only
                reference.parent.mkdir(parents=True, exist_ok=True)
                write_bytes(reference, commit.encode())

    def _from_cache(self, quant: str | None, adapter: bool, reason: str) -> Path:
        folder = self._cached_snapshot()
        if folder is None:
            cause = f"is not a local path, revision {self.revision} is not cached, and {reason}"
            raise NoSuchModelError.of(self.id, cause)
        source = f"{self.id} (as cached, since {reason})"
        try:
            return model_in(folder, quant, adapter, source)
        except ModelError:  # another program, or a download of another file, has moved the branch
            for earlier in self._left_behind() if self.revision == "main" else ():
                with suppress(ModelError):
                    path = model_in(earlier, quant, adapter, source)
                    logger.warning("%s: its latest commit is not all cached, so %s is used", self.id, earlier.name)
                    return path
            raise

    @property
    def root(self) -> Path:
        return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{self.id.replace('/', '--')}"

    def _cached_snapshot(self) -> Path | None:
        # The client's own look-up refuses a snapshot that lacks any file of the repository, as ours do on purpose.
        reference = self.root / "refs" / self.revision
        commit = _commit_in(reference) if reference.is_file() else self.revision
        folder = self.root / "snapshots" / commit
        return folder if re.fullmatch("[0-9a-f]{40}", commit) and folder.is_dir() else None

    def _left_behind(self) -> list[Path]:
        """The snapshots that no branch or tag points to, newest first."""
        named = {_commit_in(each) for each in (self.root / "refs").rglob("*") if each.is_file()}
        others = (each for each in (self.root / "snapshots").iterdir() if each.is_dir() and each.name not in named)
        return sorted(others, key=lambda each: -each.stat().st_mtime)

    def _download(self, names: list[str], commit: str | None) -> Path:
        if commit and all((self.root / "snapshots" / commit / name).is_file() for name in names):
            return self.root / "snapshots" / commit
        patterns, revision = [glob.escape(name) for name in names], commit or self.revision
        try:
            return Path(snapshot_download(self.id, revision=revision, token=self.token, allow_patterns=patterns))
        except Exception as error:
            raise self._failure(error) from error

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

    def _failure(self, error: Exception) -> ModelError:
        return self._refusal(error) or model_error(self.id, f"the download failed ({_describe(error)})")

    def _refusal(self, error: Exception) -> ModelError | None:
        """The hub's answer, if it gave one that no cached copy should hide."""
        match error:
            case errors.GatedRepoError():
                cause = f"is gated: accept its terms on the hub, then {_TOKEN_HINT}"
            case errors.RepositoryNotFoundError():
                cause = f"is neither a local path nor a model on the hub; if it is private, {_TOKEN_HINT}"
                return NoSuchModelError.of(self.id, cause)
            case errors.RevisionNotFoundError():
                cause = f"has no revision {self.revision}"
            case errors.HFValidationError():
                cause = "is neither a local path nor a valid hub id"
            case errors.HfHubHTTPError() if error.response.status_code in (401, 403):
                cause = f"the hub refused access ({_describe(error)}); {_TOKEN_HINT}"
            case _:
                return None
        return model_error(self.id, cause)


def _commit_in(reference: Path) -> str:
    return reference.read_text("ascii", "replace").strip()


def model_in(folder: Path, quant: str | None, adapter: bool, source: str) -> Path:
    """Raises ModelError unless all its weights are there."""
    names = selection.list_folder(folder)
    if adapter or (quant is None and selection.is_adapter(names)):
        selection.require_adapter(names, source)
        return folder

    def sizes() -> dict[str, int]:
        return {name: (folder / name).stat().st_size for name in names if (folder / name).is_file()}

    best = partial(_best, source, sizes, lambda models: resident_share(folder / models[0]))
    if gguf := selection.choose_gguf(names, quant, source, best):
        if missing := set(selection.gguf_parts(gguf)) - set(names):
            raise model_error(source, f"lacks {min(missing)}")
        return folder / gguf
    selection.require_safetensors_model(names, source)
    selection.choose_shards(names, folder)
    return folder


def _best(
    source: str, list_sizes: Callable[[], Mapping[str, int]], resident: Callable[[list[str]], float], models: list[str]
) -> str | None:
    """Of those whose parts are all there. It goes by all the memory, since what is free differs from load to load."""
    sizes, memory = list_sizes(), memory_limit()
    parts = {name: selection.gguf_parts(name) for name in models}
    whole = {name: sum(sizes[part] for part in each) for name, each in parts.items() if sizes.keys() >= set(each)}
    if chosen := selection.best_fitting(whole, memory, source, partial(resident, list(whole))):
        message = "%s: chose %s (%s) for this machine's %s of memory; add :QUANT for another"
        logger.info(message, source, chosen, human(whole[chosen]), human(memory))
    return chosen


def _describe(error: Exception) -> str:
    """Never the client's own message, which runs to many lines and can quote the token."""
    if isinstance(error, errors.HfHubHTTPError):
        return f"HTTP {error.response.status_code}"
    return getattr(error, "strerror", None) or type(error).__name__


@dataclass(frozen=True)
class RepositoryHeaders(Repository):
    """Writes to `scratch`, and leaves the hub's cache as it is."""

    scratch: Path

    def _remember(self, commit: str | None) -> None:
        pass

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


def _holds_gguf_header(path: Path) -> bool:
    try:
        read_header(File(path))
    except ModelError as error:
        if "runs past the end" not in str(error):
            raise
        return False
    return True
