"""From what the user typed to a checkpoint."""

import difflib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from stoker.checkpoint.adapter import Adapter, read_adapter
from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.files import model_error
from stoker.checkpoint.folder import open_folder
from stoker.checkpoint.gguf.model import open_gguf
from stoker.checkpoint.hub_name import NoSuchModelError, parse_hub_name
from stoker.checkpoint.pointer_head import read_pointer_head
from stoker.checkpoint.preset import Preset
from stoker.checkpoint.recipes import find_recipe, list_recipes
from stoker.checkpoint.selection import ADAPTER_CONFIG, CONFIG, choose_gguf, is_adapter, list_folder
from stoker.checkpoint.stores.catalog import find_model, stored_names
from stoker.checkpoint.stores.listing import Listing
from stoker.checkpoint.stores.manifest import Manifest
from stoker.config import Config
from stoker.errors import ModelError

Pins = dict[tuple[str, str | None, bool], Path]
"""Where each hub id and revision led, as a model or as an adapter, when it was first fetched."""
_pins: ContextVar[Pins | None] = ContextVar("pins", default=None)


@contextmanager
def pinned(pins: Pins) -> Iterator[None]:
    """Meanwhile, a hub id leads where it did before, though its branch may have moved. New ones are added."""
    token = _pins.set(pins)
    try:
        yield
    finally:
        _pins.reset(token)


def open_checkpoint(
    model: str, *, revision: str | None = None, token: str | None = None, offline: bool = False
) -> Checkpoint:
    """`model` is a GGUF file, `FOLDER[:QUANT]`, `HUB_ID[@REVISION][:QUANT]`, a hub address or a name in a store."""
    with _explaining_failure(model):
        return _open(*_find(model, revision, token, offline), model)


def open_headers(
    model: str, *, revision: str | None = None, token: str | None = None, offline: bool = False
) -> Checkpoint:
    """For sizes alone: its weights are made up, it may have no tokenizer, and a hub model is not downloaded."""
    with _explaining_failure(model), tempfile.TemporaryDirectory() as scratch:
        return _open(*_find(model, revision, token, offline, Path(scratch)), model, headers_only=True)


def open_model_or_adapter(
    model: str, *, revision: str | None = None, token: str | None = None, offline: bool = False
) -> tuple[Checkpoint, Adapter | None]:
    """If `model` is an adapter, the checkpoint is the base that it names."""
    with _explaining_failure(model):
        path, preset = _find(model, revision, token, offline)
        if isinstance(path, Manifest) or not is_adapter(list_folder(path)):
            return _open(path, preset, model), None
        adapter = read_adapter(path, model)
        head = read_pointer_head(path)
    base, base_revision = (head.base, head.base_revision) if head else (adapter.config.base, adapter.config.revision)
    hint = f"name a base as the model, with --lora NAME={model}"
    if base is None:
        raise model_error(model, f"is an adapter with no base_model_name_or_path; {hint}")
    try:
        base_revision = None if os.path.exists(base) else base_revision
        checkpoint = open_checkpoint(base, revision=base_revision, token=token, offline=offline)
        return checkpoint.with_preset(preset) if preset else checkpoint, adapter
    except ModelError as error:
        raise model_error(model, f"is an adapter whose base cannot be opened ({error}); {hint}") from None


def with_settings(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    """With the system prompt and the sampling defaults that `config` gives, over its own."""
    if not (config.system_prompt or config.sampling):
        return checkpoint
    return checkpoint.with_preset(Preset(config.system_prompt or "", params=config.sampling_defaults))


def open_adapter(source: str, *, token: str | None = None, offline: bool = False) -> Adapter:
    """`source` is a folder or `HUB_ID[@REVISION]`."""
    with _explaining_failure(source):
        path = Path(os.path.expanduser(source))
        if path.is_file():
            raise model_error(source, f"is a file; name the adapter's folder, which has its {ADAPTER_CONFIG}")
        return read_adapter(path if path.is_dir() else _fetch(source, None, token, offline, adapter=True), source)


def locate_adapter(
    source: str, *, revision: str | None = None, token: str | None = None, offline: bool = False
) -> Path:
    """The folder that `open_model_or_adapter` reads."""
    with _explaining_failure(source):
        return _locate(source, revision, token, offline)


def locate(model: str, *, revision: str | None = None, token: str | None = None) -> Path:
    """The folder of a model or adapter, or the first part of a GGUF file, downloaded if need be.

    A remote caller may have given the name, so no store is read, and a refusal does not tell which models are here.
    """
    with _explaining_failure(model, suggest=False):
        return _locate(model, revision, token, offline=False)


def is_hub_id(model: str) -> bool:
    return parse_hub_name(model) is not None


@contextmanager
def _explaining_failure(source: str, suggest: bool = True) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise model_error(error.filename or source, f"cannot be read: {error.strerror}") from error
    except NoSuchModelError as error:
        raise with_near_miss(error, source) if suggest else error from None


def with_near_miss(error: NoSuchModelError, model: str) -> NoSuchModelError:
    meant = _near_miss(model)
    return NoSuchModelError(f"{error}; did you mean {meant!r}?") if meant else error


def _near_miss(model: str) -> str | None:
    """The model on this machine whose name is most like it. A shared owner or folder is not enough."""
    from stoker.checkpoint.hub import cached_ids

    name, stored = parse_hub_name(model), [*stored_names(), *(each.name for each in list_recipes(Listing()))]
    typed, known = name.id if name else model, [*cached_ids(), *_models_beside(model)]
    if typed in known:
        return None
    spellings = {spelt: each for each in stored for spelt in (each, f"ollama:{each.removesuffix(':latest')}")}
    if model not in spellings and (close := difflib.get_close_matches(model, spellings, 1, 0.8)):
        return spellings[close[0]]
    alike = [each for each in sorted(known) if _likeness(os.path.basename(typed), os.path.basename(each)) >= 0.8]
    return max(alike, key=lambda each: _likeness(typed, each), default=None)


def _likeness(a: str, b: str) -> float:
    return difflib.SequenceMatcher(None, a.lower(), b.lower()).ratio()


def _models_beside(path: str) -> Iterator[str]:
    folder = os.path.dirname(path)
    with suppress(OSError, ValueError):
        for entry in Path(os.path.expanduser(folder)).iterdir():
            if entry.suffix.lower() == ".gguf" or any(
                os.path.exists(entry / each) for each in (CONFIG, ADAPTER_CONFIG)
            ):
                yield os.path.join(folder, entry.name)


def _find(
    model: str, revision: str | None, token: str | None, offline: bool, headers_to: Path | None = None
) -> tuple[Path | Manifest, Preset | None]:
    """As `_locate`, among made models and in other programs' stores too. The preset is a made model's."""
    elsewhere = partial(_locate, revision=revision, token=token, offline=offline, headers_to=headers_to)
    if not model or revision is not None:
        return elsewhere(model), None
    if path := _find_locally(model):
        return path, None
    if recipe := find_recipe(model):
        return find_model(recipe.base, partial(_locate, revision=None, token=token, offline=True)), recipe.preset
    return find_model(model, elsewhere), None


def _open(path: Path | Manifest, preset: Preset | None, name: str, headers_only: bool = False) -> Checkpoint:
    if isinstance(path, Manifest):
        checkpoint = path.open(name, headers_only)
    else:
        checkpoint = (open_folder if path.is_dir() else open_gguf)(path, name, headers_only)
    return checkpoint.with_preset(preset) if preset and preset != Preset() else checkpoint


def _locate(model: str, revision: str | None, token: str | None, offline: bool, headers_to: Path | None = None) -> Path:
    if not model:
        raise ModelError("no model was named")
    path = _find_locally(model)
    if path is None:
        return _fetch(model, revision, token, offline, headers_to=headers_to)
    if revision is not None:
        raise model_error(model, f"is a local path, so it has no revision {revision}")
    return path


def _find_locally(model: str) -> Path | None:
    location, quant = os.path.expanduser(model), None
    if not os.path.exists(location):
        location, _, quant = location.rpartition(":")
        if not quant or not os.path.isdir(location):
            return None
    path = Path(location)
    if path.is_dir():
        names = list_folder(path)
        return path if quant is None and is_adapter(names) else path / (choose_gguf(names, quant, path) or "")
    if path.suffix == ".safetensors":
        raise model_error(path, "holds only weights; name the folder that has it and config.json")
    return path


def _fetch(
    model: str,
    revision: str | None,
    token: str | None,
    offline: bool,
    adapter: bool = False,
    headers_to: Path | None = None,
) -> Path:
    if (pins := _pins.get()) and (model, revision, adapter) in pins:
        return pins[model, revision, adapter]
    name = parse_hub_name(model)
    if not name or (adapter and name.quant):
        raise NoSuchModelError.of(model, "no such file or folder, and not a hub id such as owner/name")
    revisions = {given for given in (revision, *name.revisions) if given}
    if len(revisions) > 1:
        raise model_error(model, f"was given more than one revision: {', '.join(sorted(revisions))}")
    from stoker.checkpoint.hub import (
        Repository,  # importing the client takes 0.4 s
        RepositoryHeaders,
    )

    address = name.id, min(revisions, default="main"), token
    repository = RepositoryHeaders(*address, headers_to) if headers_to else Repository(*address)
    path = repository.fetch(name.quant, offline=offline, adapter=adapter)
    if pins is not None and not headers_to:
        pins[model, revision, adapter] = path
    return path
