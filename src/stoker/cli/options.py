"""Gives a command a flag for each setting, and lists those flags under headings in its help."""

import inspect
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from typer.core import TyperCommand

from stoker.cli.other_engines import without_their_flags
from stoker.config import Group, Setting, resolve, settings_of
from stoker.errors import ConfigError

Command = Callable[..., None]

_METAVARS = {int: "N", float: "NUMBER"}
_COMMON = ("port", "host", "api_key", "admin_key", "home", "max_model_len", "quant", "threads", "device", "config_file")
_SHORT_HELP = 30  # this many flags are read at a glance, with no headings


class GroupedCommand(TyperCommand):
    """A command whose help has its own flags and the common settings first, and then the other settings by group."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        parameters: list[Any] = self.get_params(ctx)
        options = (each for each in parameters if each.param_type_name == "option")
        own = {flag: not each.is_flag for each in options for flag in (*each.opts, *each.secondary_opts)}
        if {"--port", "--max-model-len"} <= own.keys() and not ctx.resilient_parsing:
            args = without_their_flags(args, own, ctx.fail)
            take_as_typed(parameters)  # all of a server's are text, which the config parses
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Arguments", "Options", *Group)}
        helping: Any = self.get_help_option(ctx)  # its name differs between versions of click
        place = {name: index for index, name in enumerate((*_COMMON, helping.name))}
        parameters: list[Any] = sorted(self.get_params(ctx), key=lambda each: place.get(each.name or "", -1))
        for each in parameters:
            names, text = each.get_help_record(ctx)
            if each.param_type_name == "argument":
                sections["Arguments"].append((each.metavar or names, text))  # typer would add its Python type
            elif each.name in place or len(parameters) <= _SHORT_HELP:
                sections["Options"].append((names, text))
            else:
                sections[each.rich_help_panel or "Options"].append((names, text))
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def take_as_typed(parameters: Iterable[Any]) -> None:
    """Typer would check each value with pydantic, which took 0.14 s of a server's start."""

    def process(parameter: Any, ctx: Any, value: Any) -> Any:
        if not isinstance(value, str | bool | list | tuple):  # it was not given
            value = () if parameter.multiple or parameter.nargs == -1 else None
        return parameter.callback(ctx, parameter, value) if parameter.callback else value

    for each in parameters:
        each.process_value = partial(process, each)


def library_names(incomplete: str) -> list[str]:
    """For the shell to complete. Where there is none, it offers files."""
    from stoker.checkpoint.library import list_library

    return [each.name for each in list_library() if each.name.startswith(incomplete)]


def with_settings(command: Command, only: Collection[str] = ()) -> Command:
    """Replace a command's first parameter, a Config, with MODEL, `--config` and the flags of that Config's class.

    If it is a list of them, the command takes several MODELs. A command's own option hides a setting of the same name.
    """
    first, *own = inspect.signature(command).parameters.values()
    several = get_origin(first.annotation) is list
    config_class = get_args(first.annotation)[0] if several else first.annotation
    hidden = {each.name for each in own}
    settings = [each for each in settings_of(config_class) if each.name in (only or [each.name])]
    settings = [each for each in settings if each.name not in hidden]

    def run(model_argument: list[str] | str | None, config_file: str | None, **values: Any) -> None:
        given = {setting.name: values.pop(setting.name) for setting in settings}
        models = [model_argument] if isinstance(model_argument, str) else list(model_argument or [given["model"]])
        if given["model"] not in (None, *models):
            raise ConfigError(f"two models given: {models[0]} and {given['model']}")
        configs = [resolve(config_class, given | {"model": model}, _path(config_file)) for model in models]
        command(configs if several else configs[0], **values)

    # An optional MODEL would swallow the argument that follows it.
    required = (each.annotation.__metadata__[0] for each in own if each.default is each.empty)
    takes_arguments = any(isinstance(each, typer.models.ArgumentInfo) for each in required)
    model = typer.Argument(metavar="MODEL", help=settings[0].about.help, autocompletion=library_names)
    kind: Any = list[str] | None if several else str | None
    parameters = [
        _parameter("model_argument", Annotated[kind, model], inspect.Parameter.empty if takes_arguments else None),
        *(each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in own),
    ]
    return _taking(run, command, parameters, settings)


def with_settings_alone(command: Command) -> Command:
    """The same, for a command whose only parameter is a config that names no model."""
    [only] = inspect.signature(command).parameters.values()

    def run(config_file: str | None, **given: Any) -> None:
        command(resolve(only.annotation, given, _path(config_file)))

    return _taking(run, command, [], settings_of(only.annotation))


def _path(file: str | None) -> Path | None:
    return None if file is None else Path(file)


def _taking(run: Command, command: Command, own: list[inspect.Parameter], settings: Collection[Setting]) -> Command:
    file = typer.Option(
        "--config", metavar="FILE", help="A TOML file of settings. STOKER_* variables override it, and flags both."
    )
    parameters = [*own, _parameter("config_file", Annotated[str | None, file]), *map(_flag, settings)]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def with_flags(command: Command) -> Command:
    """Replace a command's last parameter, `settings`, with a flag for each field of its class."""
    *own, last = inspect.signature(command).parameters.values()
    fields = settings_of(last.annotation)

    def run(*arguments: Any, **values: Any) -> None:
        given = {each.name: each.parse(value) for each in fields if (value := values.pop(each.name)) is not None}
        command(*arguments, settings=last.annotation(**given), **values)

    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = inspect.Signature([*own, *map(_flag, fields)])  # type: ignore[attr-defined]
    return run


def _flag(setting: Setting) -> inspect.Parameter:
    """Every flag is text and defaults to None, so that parsing and precedence stay with the config."""
    kind: Any = str | None
    names, help_text = [setting.flag, *setting.about.other_flags], setting.about.help
    metavar = "SIZE" if setting.about.size else "|".join(setting.choices) or _METAVARS.get(setting.kind, "TEXT")
    if setting.kind is bool:
        kind, names, metavar = bool | None, [f"{name}/--no-{name[2:]}" for name in names], ""
    if setting.kind is tuple:
        kind, help_text = list[str] | None, f"{help_text} May be repeated."
        metavar = "NAME=PATH" if setting.about.pairs else metavar
    elif setting.name == "model":
        help_text = "The same as MODEL."
    elif setting.default is not None:
        help_text += f" Default: {setting.default_text}."
    option = typer.Option(
        *names,
        metavar=setting.about.metavar or metavar,
        help=help_text,
        show_default=False,
        rich_help_panel=setting.about.group,
    )
    return _parameter(setting.name, Annotated[kind, option])


def _parameter(name: str, annotation: object, default: object = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
