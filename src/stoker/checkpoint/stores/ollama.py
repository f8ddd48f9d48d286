"""Where Ollama keeps its models, and how it names them."""

import os
from pathlib import Path

from stoker.checkpoint.stores.listing import Listing, StoredModel

PREFIX = "ollama:"
_SERVICE = Path("/usr/share/ollama/.ollama/models")
_LAYOUTS = ("manifests-v2", "manifests")  # the first wins
_HOST, _HOST_IN_V2, _NAMESPACE, _TAG = "registry.ollama.ai", "ollama.com", "library", "latest"


def list_ollama(listing: Listing) -> None:
    given = os.environ.get("OLLAMA_MODELS")
    for root in (
        [Path(os.path.expanduser(given))] if given else [Path(os.path.expanduser("~/.ollama/models")), _SERVICE]
    ):
        names = set()
        for layout in _LAYOUTS:
            for path in listing.below(root / layout, 4):
                host, namespace, model, tag = path.parts[-4:]
                name = _shortest(host.replace("%3A", ":"), namespace, model, tag)
                if name.lower() not in names:
                    names.add(name.lower())
                    listing.models.append(StoredModel(name, "Ollama", root, path))


def listed_name(name: str) -> str | None:
    """`[[HOST/]NAMESPACE/]MODEL[:TAG]` as a listing has it, in lower case, since Ollama ignores that."""
    *places, last = name.removeprefix(PREFIX).lower().split("/")
    if len(places) > 2:
        return None
    host, namespace = [_HOST, _NAMESPACE][: 2 - len(places)] + places
    model, _, tag = last.partition(":")
    return _shortest(host, namespace, model, tag or _TAG)


def _shortest(host: str, namespace: str, model: str, tag: str) -> str:
    if host not in (_HOST, _HOST_IN_V2):
        return f"{host}/{namespace}/{model}:{tag}"
    return f"{model}:{tag}" if namespace == _NAMESPACE else f"{PREFIX}{namespace}/{model}:{tag}"
