"""The `stoker` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys
from typing import Annotated

import typer

import stoker
from stoker.cli import (
    batch,
    bench,
    calibrate,
    chains,
    chat,
    ctl,
    decide,
    doctor,
    eval,
    experiment,
    fleet,
    launch,
    merge,
    plan,
    quantize,
    serve,
    tune,
)
from stoker.cli.options import GroupedCommand
from stoker.cli.terminal import print_error, show_logs
from stoker.errors import StokerError

# Plain help: the boxed kind cuts long flags short on a narrow terminal.
app = typer.Typer(
    rich_markup_mode=None,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
for command in (serve.serve, chat.chat, batch.batch, plan.plan, doctor.doctor, quantize.quantize):
    app.command()(command)
for command in (tune.tune, chains.chains, merge.merge):
    app.command()(command)
for command in (decide.decide, eval.eval, calibrate.calibrate, experiment.experiment):
    app.command()(command)
app.command(context_settings={"ignore_unknown_options": True})(launch.launch)
app.add_typer(bench.app, name="bench")
app.add_typer(ctl.app, name="ctl")
app.add_typer(fleet.app, name="fleet")
for commands in (app, bench.app, ctl.app, fleet.app):
    for registered in commands.registered_commands:
        registered.cls = GroupedCommand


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


def _drop_other_commands(name: str) -> None:
    """Typer builds a validator for every flag of every command, which would delay a server's start."""
    if asked := [each for each in app.registered_commands if each.callback and each.callback.__name__ == name]:
        app.registered_commands, app.registered_groups = asked, []


def main() -> None:
    show_logs()
    _drop_other_commands(sys.argv[1] if len(sys.argv) > 1 else "")
    try:
        app(prog_name="stoker")
    except StokerError as error:
        print_error(error)
        sys.exit(1)
