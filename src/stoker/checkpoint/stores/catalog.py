"""The models of all stores, and which of them a name means."""

import logging
import re
from collections.abc import Callable
from pathlib import Path

from stoker.checkpoint.files import model_error
from stoker.checkpoint.hub_name import NoSuchModelError
from stoker.checkpoint.stores import lm_studio, ollama
from stoker.checkpoint.stores.listing import Listing
from stoker.checkpoint.stores.manifest import Manifest, read_manifest
from stoker.errors import ModelError

logger = logging.getLogger(__name__)
# The hub's few repositories with no owner have no GGUF files, so NAME:TAG is never one of them.
_MAY_BE_ON_HUB = re.compile(r"[\w.-]+(/[\w.-]+(:.+)?)?")


def list_stores() -> Listing:
    """No model is opened, so a damaged one is listed too. It never raises."""
    listing = Listing()
    ollama.list_ollama(listing)
    lm_studio.list_lm_studio(listing)
    return listing


def stored_names() -> list[str]:
    return list(dict.fromkeys(model.name for model in list_stores().models))


def find_model(name: str, locate: Callable[[str], Path]) -> Path | Manifest:
    """For a name that is no path. `locate` finds a hub id or a path, and a name that may be a hub id is its first."""
    failure = None
    if _MAY_BE_ON_HUB.fullmatch(name):
        try:
            return locate(name)
        except ModelError as error:
            failure = error
    listing = list_stores()
    if found := _stored(name, listing, locate):
        if failure:
            logger.info("%s; using the copy in another program's store", failure)
        return found
    if name.startswith((ollama.PREFIX, lm_studio.PREFIX)):
        failure = NoSuchModelError.of(name, "is not in that program's store")
    if failure is None:
        try:
            return locate(name)
        except ModelError as error:
            failure = error
    if listing.problems:
        raise ModelError(f"{failure}; a store that may have it was skipped ({listing.problems[0]})") from None
    raise failure


def _stored(name: str, listing: Listing, locate: Callable[[str], Path]) -> Path | Manifest | None:
    """A damaged copy is reported only if no store has a sound one."""
    damage, listed = [], ollama.listed_name(name)
    for model in listing.models:
        try:
            if model.program == "Ollama" and model.name.lower() == listed:
                return read_manifest(model)
            if model.program == "LM Studio" and (location := lm_studio.location_in(model, name)):
                return locate(location)
        except ModelError as error:
            damage.append(model_error(name, f"in {model.program}'s store, {error}"))
    if damage:
        raise damage[0]
    return None
