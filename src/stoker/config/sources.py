"""Merges given values, `STOKER_*` variables and a TOML file, in that order of precedence."""

import difflib
import logging
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from stoker.config.fleet import FleetConfig
from stoker.config.schema import Group, Setting, settings_of
from stoker.config.server import FIRST_MODELS, ServedConfig, ServerConfig, Tables, name_key, overlaid, table_of
from stoker.config.settings import SAMPLING, Config
from stoker.errors import ConfigError
from stoker.system.textfile import read_text

C = TypeVar("C", bound=Config | FleetConfig)

# One file or environment serves every command, so a server's setting is never unknown there.
_KNOWN = {setting.name: setting for setting in (*settings_of(FleetConfig), *settings_of(ServerConfig))}
_OTHER_NAMES = {
    flag.lstrip("-").replace("-", "_"): name for name, setting in _KNOWN.items() for flag in setting.about.other_flags
}
# The machine is looked at once, for all of a server's models.
_OF_ONE_MODEL = {each.name: each for each in settings_of(ServedConfig) if each.about.group != Group.RANKS}
del _OF_ONE_MODEL["device"], _OF_ONE_MODEL["backend"], _OF_ONE_MODEL["served_model_name"]


def resolve(config_class: type[C], given: Mapping[str, object], file: Path | None = None) -> C:
    """Build a config. A given value of None counts as not given."""
    settings = {setting.name: setting for setting in settings_of(config_class)}
    in_file = read_settings(file) if file else {}
    tables: Tables = in_file.pop("models", {})
    misspelt = _misspelt_variables()
    values: dict[str, Any] = _from_environment(setting for name, setting in settings.items() if given.get(name) is None)
    for name, value in given.items():
        if name not in settings:
            raise ConfigError(_unknown(name, settings))
        if value is not None:
            values[name] = settings[name].parse(value)
    is_server = issubclass(config_class, ServerConfig)
    if is_server:
        tables = {name: _outranked(table, values) for name, table in tables.items()}
    elif table := table_of(tables, values.get("model") or in_file.get("model", "")):
        in_file, values = overlaid(in_file, table), values | {key: table[key] for key in table if key == "model"}
    values = overlaid(in_file, values)
    if "model" in settings and "model" not in values and not is_server:
        raise ConfigError("no model given: name a hub id, a folder of safetensors or a GGUF file")
    is_open = not values.get("api_key") and values.get("host", "localhost") not in ("localhost", "127.0.0.1", "::1")
    if "api_key" in settings and "api_key" in misspelt and is_open:
        raise ConfigError(f"{misspelt['api_key']} is unknown, so no key would be needed; did you mean STOKER_API_KEY?")
    values = {name: value for name, value in values.items() if name in settings}
    if is_server:
        values["models"] = tables
    return config_class(**values)


def _outranked(table: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A model's table, once flags and variables that are for every model have overridden it."""
    for_all = given.keys() - {"model", "sampling", *FIRST_MODELS}
    kept = {name: value for name, value in table.items() if name not in for_all}
    return overlaid(kept, {"sampling": given.get("sampling", ())})


def read_settings(path: Path) -> dict[str, Any]:
    """The checked values in a TOML file. Its `[models.NAME]` tables, if it has any, are under `models`."""
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    tables = document.pop("models", {})
    if not isinstance(tables, dict) or not all(isinstance(each, dict) for each in tables.values()):
        raise ConfigError(f'{path}: each model needs a table of its own, such as [models."owner/name"]')
    if len({name_key(name) for name in tables}) < len(tables):
        raise ConfigError(f"{path}: a model has two tables")
    models = {name: _read_table(each, _OF_ONE_MODEL, f'{path}, [models."{name}"]') for name, each in tables.items()}
    return _read_table(document, _KNOWN, str(path)) | ({"models": models} if models else {})


def _read_table(table: Mapping[str, object], known: Mapping[str, Setting], source: str) -> dict[str, Any]:
    values = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name in _KNOWN and name not in known:
            raise ConfigError(f"{source}: {name} cannot be set for one model, so put it before the first table")
        if name not in known:
            where = "settings go at the top level, not in a table" if known is _KNOWN else "quote a name with a dot"
            raise ConfigError(f"{source}: {_unknown(key, known)}" + f" ({where})" * isinstance(value, dict))
        if name in values:
            raise ConfigError(f"{source}: {name} is set twice")
        values[name] = _parse(known[name], value, source)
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
    meant = f"sampling.{name}" if name in SAMPLING else _meant(name, known)
    return f"unknown setting {name!r}" + (f"; did you mean {meant!r}?" if meant else "")


def closest(name: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(known), n=1, cutoff=0.75)), None)
