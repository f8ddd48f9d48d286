"""The files that a submission names, and whether its submitter may name them."""

import os
from collections.abc import Sequence
from pathlib import Path

from stoker.checkpoint.open import is_hub_id, locate
from stoker.checkpoint.selection import files_of
from stoker.server.http.errors import HttpError

Allowed = Sequence[str] | None  # the folders open to a remote submitter; None for a local one


def is_local(source: str) -> bool:
    """As the loader decides it: a path that exists wins over a hub id."""
    return not is_hub_id(source) or os.path.exists(source) or os.path.isdir(source.rpartition(":")[0])


def locate_allowed(source: str, allowed: Allowed, *, revision: str | None = None, token: str | None = None) -> Path:
    """Downloads a hub model. A path is refused before it is opened, so a refusal says nothing of what is there."""
    if not is_local(source):
        return locate(source, revision=revision, token=token)
    _require_allowed(source, source, allowed)
    path = locate(source).absolute()
    for file in files_of(path).values():
        _require_allowed(str(file), source, allowed)
    return path


def _require_allowed(path: str, source: str, allowed: Allowed) -> None:
    if allowed is not None and not any(_real(path).is_relative_to(_real(folder)) for folder in allowed):
        message = f"{source!r:.200} is, or links to, a path that a remote submitter may not name; see --allowed-folder"
        raise HttpError(403, message, "model_repo", "path_not_allowed")


def _real(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
