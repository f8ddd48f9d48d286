"""Merges given values, `STOKER_*` variables and a TOML file, in that order of precedence."""

import difflib
import logging
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from stoker.config.fleet import FleetConfig
from stoker.config.schema import Setting, settings_of
from stoker.config.server import ServerConfig
from stoker.config.settings import Config
from stoker.errors import ConfigError
from stoker.system.textfile import read_text

C = TypeVar("C", bound=Config | FleetConfig)

# One file or environment serves every command, so a server's setting is never unknown there.
_KNOWN = {setting.name: setting for setting in (*settings_of(FleetConfig), *settings_of(ServerConfig))}
_OTHER_NAMES = {
    flag.lstrip("-").replace("-", "_"): name for name, setting in _KNOWN.items() for flag in setting.about.other_flags
}


def resolve(config_class: type[C], given: Mapping[str, object], file: Path | None = None) -> C:
    """Build a config. A given value of None counts as not given."""
    settings = {setting.name: setting for setting in settings_of(config_class)}
    values: dict[str, Any] = read_settings(file) if file else {}
    misspelt = _misspelt_variables()
    values |= _from_environment(setting for name, setting in settings.items() if given.get(name) is None)
    for name, value in given.items():
        if name not in settings:
            raise ConfigError(_unknown(name, settings))
        if value is not None:
            values[name] = settings[name].parse(value)
    if "model" in settings and "model" not in values:
        raise ConfigError("no model given: name a hub id, a folder of safetensors or a GGUF file")
    is_open = not values.get("api_key") and values.get("host", "localhost") not in ("localhost", "127.0.0.1", "::1")
    if "api_key" in settings and "api_key" in misspelt and is_open:
        raise ConfigError(f"{misspelt['api_key']} is unknown, so no key would be needed; did you mean STOKER_API_KEY?")
    return config_class(**{name: value for name, value in values.items() if name in settings})


def read_settings(path: Path) -> dict[str, object]:
    """The checked values in a TOML file."""
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    values = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name not in _KNOWN:
            hint = " (settings go at the top level, not in a table)" if isinstance(value, dict) else ""
            raise ConfigError(f"{path}: {_unknown(key, _KNOWN)}{hint}")
        if name in values:
            raise ConfigError(f"{path}: {name} is set twice")
        values[name] = _parse(_KNOWN[name], value, source=str(path))
    return values


def _from_environment(settings: Iterable[Setting]) -> dict[str, object]:
    values = {}
    for setting in settings:
        text = os.environ.get(setting.variable)
        # An empty variable counts as unset, but an empty key must not leave a server open.
        if text or (text is not None and setting.name in ("api_key", "admin_key")):
            values[setting.name] = _parse(setting, text, source=setting.variable)
    return values


def _misspelt_variables() -> dict[str, str]:
    """Warns of each, and gives them by the setting that was meant."""
    # Not an error: Kubernetes, for one, sets STOKER_SERVICE_HOST and the like for a service named stoker.
    found = {}
    for variable in os.environ:
        name = variable.removeprefix("STOKER_").lower()
        if variable.startswith("STOKER_") and name not in _KNOWN and (meant := _meant(name, _KNOWN)):
            logging.getLogger("stoker").warning("ignoring %s; did you mean %s?", variable, _KNOWN[meant].variable)
            found[meant] = variable
    return found


def _parse(setting: Setting, value: object, source: str) -> object:
    try:
        return setting.parse(value)
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None


def _meant(name: str, known: Mapping[str, Setting]) -> str | None:
    own = _OTHER_NAMES.get(name.lower().replace("-", "_"))
    return own if own in known else closest(name, known)


def _unknown(name: str, known: Mapping[str, Setting]) -> str:
    meant = _meant(name, known)
    return f"unknown setting {name!r}" + (f"; did you mean {meant!r}?" if meant else "")


def closest(name: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(known), n=1, cutoff=0.75)), None)
