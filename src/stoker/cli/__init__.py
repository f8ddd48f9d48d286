"""The `stoker` command. Only the command that is asked for is imported, and it imports what it needs when it runs."""

import importlib
import io
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import stoker
from stoker.cli.options import GroupedCommand, take_as_typed
from stoker.cli.terminal import print_error, show_logs
from stoker.errors import StokerError

# Each is a function of that name, or the `app`, in the module of that name, unless this gives MODULE.FUNCTION.
_COMMANDS = {
    "serve": "",
    "run": "chat.run",
    "chat": "",
    "list": "library.list_",
    "pull": "library.pull",
    "show": "library.show",
    "rm": "library.rm",
    "ps": "ctl.ps",
    **dict.fromkeys(("service", "batch", "plan", "doctor", "quantize", "tune", "chains", "merge"), ""),
    **dict.fromkeys(("decide", "eval", "calibrate", "experiment", "launch", "bench", "ctl", "fleet"), ""),
}
_PASS_FLAGS_ON = ("launch", "service")


@cache
def _command(name: str) -> Any:
    file, _, function = (_COMMANDS[name] or f"{name}.{name}").partition(".")
    module = importlib.import_module(f"stoker.cli.{file}")
    holder = typer.Typer(rich_markup_mode=None)
    if hasattr(module, function):
        settings = {"ignore_unknown_options": name in _PASS_FLAGS_ON}
        holder.command(name, cls=GroupedCommand, context_settings=settings)(getattr(module, function))
    else:
        holder.add_typer(module.app, name=name)
        for registered in module.app.registered_commands:
            registered.cls = GroupedCommand
    return typer.main.get_group(holder).commands[name]


class _Commands(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        return _command(name)

    def __iter__(self) -> Iterator[str]:
        return iter(_COMMANDS)

    def __len__(self) -> int:
        return len(_COMMANDS)


class _Root(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _Commands()  # type: ignore[assignment]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        take_as_typed(self.get_params(ctx))
        return super().parse_args(ctx, args)

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_COMMANDS)


# Plain help: the boxed kind cuts long flags short on a narrow terminal.
app = typer.Typer(
    cls=_Root,
    rich_markup_mode=None,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"stoker {stoker.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Run open language models."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may lack the letters of a label or a reply
    show_logs()
    try:
        app(prog_name="stoker")
    except StokerError as error:
        print_error(error)
        sys.exit(1)
