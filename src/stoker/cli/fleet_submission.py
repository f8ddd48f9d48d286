"""A submission, from the file and flags of `stoker fleet submit`."""

import json
import os
from pathlib import Path
from typing import Any

from stoker.errors import ConfigError
from stoker.system.textfile import read_text


def read_submission(
    model: str | None, file: Path | None, fields: dict[str, Any], params: dict[str, Any]
) -> dict[str, Any]:
    """A field or a parameter that is None was not given. The fleet checks the result."""
    if model and model.lower().endswith(".json") and not os.path.isdir(model):
        if file:
            raise ConfigError(f"two submission files given: {model} and {file}")
        file, model = Path(model), None
    body = _read_object(file) if file else {}
    body |= {name: value for name, value in (fields | {"model_repo": model}).items() if value is not None}
    if "model_repo" not in body:
        raise ConfigError(f"{file} has no model_repo; name a MODEL too" if file else "name a MODEL to submit")
    if fields.get("reward_model"):
        body.pop("reward_repo", None)
    for name, value in params.items():
        if value is not None and isinstance(earlier := body.get("generation_params") or {}, dict):
            body["generation_params"] = earlier | {name: value}
            body.pop(name, None)  # a record repeats it
    for name in ("model_repo", "reward_model", "reward_repo"):
        if isinstance(body.get(name), str) and body[name] not in ("default", "likelihood"):
            body[name] = _from_anywhere(body[name])
    return body


def _read_object(file: Path) -> dict[str, Any]:
    try:
        body = json.loads(read_text(file))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ConfigError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ConfigError(f"{file} must hold a JSON object")
    return body


def _from_anywhere(source: str) -> str:
    """The fleet has another working folder."""
    path = os.path.expanduser(source)
    return os.path.abspath(path) if os.path.exists(path) or os.path.isdir(path.rpartition(":")[0]) else source
