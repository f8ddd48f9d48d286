"""From what the user typed to a checkpoint."""

import os
import re
from pathlib import Path

from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.files import model_error
from stoker.checkpoint.folder import open_folder
from stoker.checkpoint.gguf.model import open_gguf
from stoker.checkpoint.selection import choose_gguf, list_folder
from stoker.errors import ModelError

_HUB_MODEL = re.compile(
    r"(?P<id>\w[\w.-]*(/[\w.-]+)?)(?<!\.gguf)(@(?P<before>[\w./+-]+))?(:(?P<quant>[^@]+))?(@(?P<after>[\w./+-]+))?"
)


def open_checkpoint(
    model: str, *, revision: str | None = None, token: str | None = None, offline: bool = False
) -> Checkpoint:
    """`model` is a GGUF file, `FOLDER[:QUANT]` or `HUB_ID[@REVISION][:QUANT]`. Only headers are read."""
    if not model:
        raise ModelError("no model was named")
    try:
        path = _find_locally(model)
        if path is None:
            path = _fetch(model, revision, token, offline)
        elif revision is not None:
            raise model_error(model, f"is a local path, so it has no revision {revision}")
        return open_folder(path, model) if path.is_dir() else open_gguf(path, model)
    except OSError as error:
        raise model_error(error.filename or model, f"cannot be read: {error.strerror}") from error


def _find_locally(model: str) -> Path | None:
    location, quant = os.path.expanduser(model), None
    if not os.path.exists(location):
        location, _, quant = location.rpartition(":")
        if not quant or not os.path.isdir(location):
            return None
    path = Path(location)
    if path.is_dir():
        return path / (choose_gguf(list_folder(path), quant, path) or "")
    if path.suffix == ".safetensors":
        raise model_error(path, "holds only weights; name the folder that has it and config.json")
    return path


def _fetch(model: str, revision: str | None, token: str | None, offline: bool) -> Path:
    parts = _HUB_MODEL.fullmatch(model)
    if not parts:
        raise model_error(model, "no such file or folder, and not a hub id such as owner/name")
    revisions = {given for given in (revision, parts["before"], parts["after"]) if given}
    if len(revisions) > 1:
        raise model_error(model, f"was given more than one revision: {', '.join(sorted(revisions))}")
    from stoker.checkpoint.hub import Repository  # importing the client takes 0.4 s

    return Repository(parts["id"], min(revisions, default="main"), token).fetch(parts["quant"], offline=offline)
