"""Bringing the files that a model needs from the Hugging Face hub into its cache."""

import glob
import logging
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, snapshot_download

from stoker.checkpoint import selection
from stoker.checkpoint.files import model_error
from stoker.checkpoint.sentence import module_files
from stoker.errors import ModelError

logger = logging.getLogger(__name__)

_LISTING_TIMEOUT_SECONDS = 10
_TOKEN_HINT = "set HF_TOKEN or run `hf auth login`"


def download_folder() -> Path:
    """The hub's cache, or the nearest folder above it if nothing has been downloaded yet."""
    cache = Path(constants.HF_HUB_CACHE).absolute()
    return next(folder for folder in (cache, *cache.parents) if os.path.isdir(folder))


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
        names = {file.rfilename for file in info.siblings or ()}
        if adapter or (quant is None and selection.is_adapter(names)):
            selection.require_adapter(names, self.id)
            own_tokenizer = ["tokenizer.json"] if selection.POINTER_HEAD in names else []
            wanted = [name for name in (*selection.ADAPTER_FILES, *own_tokenizer) if name in names]
            return self._download(wanted, info.sha)
        if gguf := selection.choose_gguf(names, quant, self.id):
            return self._download(selection.gguf_parts(gguf), info.sha) / gguf
        selection.require_safetensors_model(names, self.id)
        folder = self._download([name for name in selection.SIDE_FILES if name in names], info.sha)
        modules = [name for name in module_files(folder) if name in names]
        return self._download([*selection.choose_shards(names, folder), *modules], info.sha)

    def _from_cache(self, quant: str | None, adapter: bool, reason: str) -> Path:
        folder = self._cached_snapshot()
        if folder is None:
            raise model_error(self.id, f"is not a local path, revision {self.revision} is not cached, and {reason}")
        source = f"{self.id} (as cached, since {reason})"
        names = selection.list_folder(folder)
        if adapter or (quant is None and selection.is_adapter(names)):
            selection.require_adapter(names, source)
            return folder
        if gguf := selection.choose_gguf(names, quant, source):
            return folder / gguf
        selection.require_safetensors_model(names, source)
        return folder

    def _cached_snapshot(self) -> Path | None:
        # The client's own look-up refuses a snapshot that lacks any file of the repository, as ours do on purpose.
        root = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{self.id.replace('/', '--')}"
        reference = root / "refs" / self.revision
        commit = reference.read_text("ascii", "replace").strip() if reference.is_file() else self.revision
        folder = root / "snapshots" / commit
        return folder if re.fullmatch("[0-9a-f]{40}", commit) and folder.is_dir() else None

    def _download(self, names: list[str], commit: str | None) -> Path:
        folder = self._cached_snapshot()
        if folder and folder.name == commit and all((folder / name).is_file() for name in names):
            return folder
        patterns = [glob.escape(name) for name in names]
        try:
            return Path(snapshot_download(self.id, revision=self.revision, token=self.token, allow_patterns=patterns))
        except Exception as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> ModelError:
        return self._refusal(error) or model_error(self.id, f"the download failed ({_describe(error)})")

    def _refusal(self, error: Exception) -> ModelError | None:
        """The hub's answer, if it gave one that no cached copy should hide."""
        match error:
            case errors.GatedRepoError():
                cause = f"is gated: accept its terms on the hub, then {_TOKEN_HINT}"
            case errors.RepositoryNotFoundError():
                cause = f"is neither a local path nor a model on the hub; if it is private, {_TOKEN_HINT}"
            case errors.RevisionNotFoundError():
                cause = f"has no revision {self.revision}"
            case errors.HFValidationError():
                cause = "is neither a local path nor a valid hub id"
            case errors.HfHubHTTPError() if error.response.status_code in (401, 403):
                cause = f"the hub refused access ({_describe(error)}); {_TOKEN_HINT}"
            case _:
                return None
        return model_error(self.id, cause)


def _describe(error: Exception) -> str:
    """Never the client's own message, which runs to many lines and can quote the token."""
    if isinstance(error, errors.HfHubHTTPError):
        return f"HTTP {error.response.status_code}"
    return getattr(error, "strerror", None) or type(error).__name__
