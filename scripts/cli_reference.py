"""Writes the manual's reference of commands and flags, from their declarations.

python scripts/cli_reference.py docs/cli.md
"""

import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer

from stoker.cli import app
from stoker.config import Config, FleetConfig, Group, ServerConfig, Setting, settings_of

OPENING = """\
# Commands and flags

`make docs` writes this page from the code, so do not edit it. Every command prints its own part with `-h` or `--help`,
and `stoker --version` prints the version.

A setting is a flag, a variable, and a key in the TOML file of `--config`: `--max-model-len` is also
`STOKER_MAX_MODEL_LEN` and `max_model_len`. [Get started](start.md#settings) says which wins, and how sizes and
lists are written. Other spellings are [those of other engines](serve.md#move-from-another-engine),
and another engine's flag works only on the command line."""

MODEL = settings_of(Config)
SERVER = tuple(each for each in settings_of(ServerConfig) if each.name not in {own.name for own in MODEL})
FLEET = settings_of(FleetConfig)
# Each table of settings, and who takes them.
SETTINGS = {
    "Model settings": (MODEL, "These are for the commands that run a model, and for [`stoker.LLM`](python.md)."),
    "Server settings": (SERVER, "These are for `stoker serve`."),
    "Fleet settings": (FLEET, "These are for `stoker fleet serve`."),
}


def page() -> str:
    commands = dict(_commands(typer.main.get_command(app), "stoker"))
    index = [(f"[`{name}`](#{_anchor(name)})", _prose(command.help)) for name, command in commands.items()]
    parts = [OPENING, _table(("Command", "What it does"), index)]
    for name, command in commands.items():
        parts += _command(name, command)
    for title, (settings, takers) in SETTINGS.items():
        parts += [f"## {title}", takers]
        for group in Group:
            if rows := [_setting(each, commands) for each in settings if each.about.group == group]:
                parts += [f"### {group}", _table(("Flag", "Variable", "Default", "Meaning", "Other spellings"), rows)]
    return "\n\n".join(parts) + "\n"


def _commands(command: Any, name: str) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name, command
        return
    for word, each in command.commands.items():
        yield from _commands(each, f"{name} {word}")


def _command(name: str, command: Any) -> Iterator[str]:
    names = [each.name for each in command.params]
    cut = names.index("config_file") + 1 if "config_file" in names else len(names)  # settings follow --config
    own, settings = command.params[:cut], names[cut:]
    declared = inspect.signature(command.callback).parameters
    yield f"## {name}"
    yield f"```sh\n{' '.join([name, *filter(None, map(_usage, own))])}\n```"
    yield _prose(command.help)
    rows = [_parameter(each, _choices(declared[each.name].annotation)) for each in own]
    yield _table(("Argument or flag", "Variable", "Default", "Meaning"), rows)
    if settings:
        yield f"It also takes {_taken(set(settings), set(names))}."


def _taken(settings: set[str], names: set[str]) -> str:
    """A command's own flag may stand in for the setting of that name."""
    whole = [title for title, (table, _) in SETTINGS.items() if {each.name for each in table} <= names]
    if whole:
        return " and ".join(f"the [{title.lower()}](#{_anchor(title)})" for title in whole)
    flags = ", ".join(f"`{each.flag}`" for each in MODEL if each.name in settings)
    return f"these [model settings](#model-settings): {flags}"


def _usage(parameter: Any) -> str:
    if parameter.param_type_name == "option":
        return f"{parameter.opts[0]} {parameter.metavar}" if parameter.required else ""
    metavar = str(parameter.metavar)
    if metavar.startswith("["):
        return metavar
    plain = parameter.required or parameter.name == "model_argument"
    return (metavar if plain else f"[{metavar}]") + ("..." if parameter.nargs == -1 else "")


def _parameter(parameter: Any, choices: Sequence[str]) -> tuple[str, ...]:
    if parameter.param_type_name == "argument":
        name = f"`{parameter.metavar}`"
    else:
        value = "" if parameter.is_flag else "|".join(choices) or parameter.metavar or "NUMBER"
        name = _flags([*parameter.opts, *parameter.secondary_opts], value)
    meaning, default = _meaning(parameter.help)
    if parameter.required:
        default = "required"
    elif parameter.default is not None and parameter.default is not False:
        default = f"`{parameter.default}`"
    variables = [parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar or ()
    return name, _code(variables), default, meaning


def _setting(setting: Setting, commands: dict[str, Any]) -> tuple[str, ...]:
    command = commands["stoker fleet serve" if setting in FLEET else "stoker serve"]
    option = next(each for each in command.params if each.name == setting.name)
    meaning, default = _meaning(option.help)
    if setting.default not in (None, ()) and setting.name != "model":
        default = f"`{default}`"
    if setting.about.most is not None:
        meaning += f" At most {setting.about.most}."
    name = _flags([setting.flag, *option.secondary_opts[:1]], option.metavar)
    others = [_code([*setting.about.other_flags, *option.secondary_opts[1:]])]
    others += [f"`{other}` for `{own}`" for other, own in setting.about.synonyms]
    return name, f"`{setting.variable}`", default, meaning, ", ".join(filter(None, others))


def _choices(annotation: Any) -> tuple[str, ...]:
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return _choices(get_args(annotation)[0]) if get_args(annotation) else ()


def _meaning(text: str) -> tuple[str, str]:
    """A flag's help without its sentence about the default, and that default."""
    found = re.search(r" ?Default: (.*?)\.(?= [A-Z]|$)", text)
    return (_prose(text.replace(found[0], "")), _prose(found[1])) if found else (_prose(text), "")


def _flags(names: Sequence[str], value: str | None) -> str:
    return _code([f"{names[0]} {value}" if value else names[0], *names[1:]])


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{each}`" for each in names)


def _prose(text: str) -> str:
    return " ".join(text.split()).replace("*", r"\*")


def _anchor(title: str) -> str:
    return title.lower().replace(" ", "-")


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Leaves out the columns that are empty."""
    kept = [index for index in range(len(header)) if any(row[index] for row in rows)]
    first, *rest = ("| " + " | ".join(row[at].replace("|", r"\|") for at in kept) + " |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(kept) + "|", *rest])


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), "utf-8")
