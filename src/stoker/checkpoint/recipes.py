"""The models that `create` and `copy` make: a name for another model, with a preset. Each is one small JSON file."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
import platformdirs

from stoker.checkpoint.files import File, model_error
from stoker.checkpoint.preset import Preset
from stoker.checkpoint.stores.listing import Listing
from stoker.checkpoint.stores.manifest import Message, read_parameters
from stoker.config.server import name_key
from stoker.errors import ModelError
from stoker.system.files import write_bytes, writing

_VERSION = 1
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*){0,2}(:\w[\w.-]*)?", re.ASCII)
_LONGEST_NAME = 200


class _Versioned(msgspec.Struct, frozen=True):
    version: int


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    """`base` names a model in the hub's cache or a store, never another recipe. `parameters` are a Modelfile's."""

    version: int = _VERSION
    name: str
    base: str
    system: str = ""
    messages: list[Message] = []
    parameters: dict[str, Any] = {}
    license: list[str] = []

    @property
    def preset(self) -> Preset:
        messages = tuple((each.role, each.content) for each in self.messages)
        return replace(read_parameters(self.parameters, self.name)[0], system=self.system, messages=messages)

    def save(self) -> None:
        if not (path := recipe_path(self.name)):
            form = f"NAME[:TAG] or OWNER/NAME[:TAG], in at most {_LONGEST_NAME} letters, digits, dots and dashes"
            raise ModelError(f"{self.name!r:.250} cannot be a model's name, which is {form}")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, msgspec.json.format(msgspec.json.encode(self)))


def recipe_path(name: str) -> Path | None:
    """None for a name that no made model can have."""
    if len(name) > _LONGEST_NAME or not _NAME.fullmatch(name):
        return None
    return _folder() / f"{quote(name_key(name), safe='')}.json"


def find_recipe(name: str) -> Recipe | None:
    path = recipe_path(name)
    return _read(path) if path and os.path.isfile(path) else None


def list_recipes(listing: Listing) -> list[Recipe]:
    """One that cannot be read is among the listing's problems."""
    recipes = []
    for path in listing.below(_folder(), 1):
        try:
            recipes += [_read(path)] if path.suffix == ".json" else []
        except ModelError as error:
            listing.problems.append(str(error))
    return recipes


def _folder() -> Path:
    return platformdirs.user_data_path("stoker") / "models"


def _read(path: Path) -> Recipe:
    text = File(path).text()
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).version) != _VERSION:
            raise model_error(path, f"has version {version}, which this stoker cannot read; upgrade it")
        return msgspec.json.decode(text, type=Recipe)
    except (msgspec.DecodeError, RecursionError) as error:
        raise model_error(path, f"is damaged: {error}") from None
