"""Where LM Studio keeps its models: a folder `PUBLISHER/MODEL` for each repository."""

import os
import re
from pathlib import Path

from stoker.checkpoint.files import File, read_optional_json
from stoker.checkpoint.stores.listing import Listing, StoredModel
from stoker.errors import ModelError

PREFIX = "lmstudio:"
_NAME = re.compile(rf"(?:{PREFIX})?(?P<folder>[^/:]+/[^/:]+)(?P<rest>:.+|/.+\.(?i:gguf))?")


def list_lm_studio(listing: Listing) -> None:
    for root in _roots(listing):
        for folder in listing.below(root, 2):
            if any(each.suffix.lower() in (".gguf", ".safetensors") for each in listing.below(folder, 1)):
                listing.models.append(StoredModel(PREFIX + "/".join(folder.parts[-2:]), "LM Studio", root, folder))


def location_in(model: StoredModel, name: str) -> str | None:
    """`FOLDER[:QUANT]` or a file's path, if `name` is of that model."""
    parts = _NAME.fullmatch(name)
    if not parts or (PREFIX + parts["folder"]).lower() != model.name.lower():
        return None
    return f"{model.path}{parts['rest'] or ''}"


def _roots(listing: Listing) -> list[Path]:
    user = Path(os.path.expanduser("~"))
    homes, roots = [user / ".lmstudio", user / ".cache" / "lm-studio"], []
    try:
        if os.path.exists(pointer := user / ".lmstudio-home-pointer"):
            homes.insert(0, Path(File(pointer).text().strip()))
    except ModelError as error:
        listing.problems.append(str(error))
    for home in dict.fromkeys(homes):
        try:
            if isinstance(moved := read_optional_json(home / "settings.json").get("downloadsFolder"), str):
                roots.append(Path(moved))
        except ModelError as error:
            listing.problems.append(str(error))
        roots.append(home / "models")
    return [root for root in dict.fromkeys(roots) if root.is_absolute() and "\0" not in str(root)]
