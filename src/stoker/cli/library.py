"""`stoker list`, `pull`, `show` and `rm`: the models on this machine. They need no server."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stoker.cli.ctl import AsJson, Key, Url
from stoker.cli.options import library_names
from stoker.cli.remote import DEFAULT_URL, Remote
from stoker.cli.terminal import plain_table, printable
from stoker.config import Config, ServerConfig, resolve
from stoker.config.schema import human
from stoker.errors import ConfigError, ModelError, StokerError
from stoker.system.files import writing

if TYPE_CHECKING:
    from stoker.checkpoint.library import Listed
    from stoker.checkpoint.pull import Blob, Report

File = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="A TOML file of settings, as for `serve`.")]
_NAME = typer.Argument(metavar="MODEL", help="A name that `stoker list` shows.", autocompletion=library_names)
_ABILITIES = {"completion": "chat", "embedding": "embed"}  # where Ollama's words differ
logger = logging.getLogger("stoker")


def list_(
    everything: Annotated[bool, typer.Option("--all", help="Also those that stoker cannot run, and why.")] = False,
    as_json: AsJson = False,
    file: File = None,
) -> None:
    """List the models on this machine. They are in the hub's cache, and in Ollama's and LM Studio's stores."""
    from stoker.server.library import list_models

    config, problems = resolve(ServerConfig, {}, file), list[str]()
    described = list(_described(list_models(config, problems), config))
    for problem in problems:
        logger.warning("%s", problem)
    usable, others = ([each for each in described if bool(each["problem"]) is bad] for bad in (False, True))
    if as_json:
        print(json.dumps(described if everything else usable, indent=2))
        return
    rows = [
        (*(each["name"], human(each["size"]), each["format"]), ", ".join(each["abilities"]), _fit(each), each["store"])
        for each in usable
    ]
    print(plain_table(("NAME", "SIZE", "FORMAT", "ABILITIES", "FITS", "STORE"), rows))
    if others and everything:
        causes = [(each["name"], human(each["size"]), each["problem"]) for each in others]
        print("", plain_table(("CANNOT RUN", "SIZE", "BECAUSE"), causes), sep="\n")
    elif others:
        logger.info("stoker cannot run %d more, which --all shows", len(others))
    elif not usable:
        logger.info("`stoker pull owner/name` downloads a model from Hugging Face")


def show(model: Annotated[str, _NAME], as_json: AsJson = False, file: File = None) -> None:
    """Show a model's architecture, context, abilities, defaults and place."""
    from stoker.server.library import list_models

    config = resolve(ServerConfig, {}, file)
    [described] = _described([_named(model, list_models(config), guess=True)], config)
    if described["problem"]:
        raise ModelError(f"{described['name']} cannot be run: {described['problem']}")
    if as_json:
        print(json.dumps(described, indent=2))
        return
    fits = "yes" if described["fits"] else f"no: {described['misfit']}"
    worded = {"size": human(described["size"]), "fits": fits, "misfit": None}
    for label, value in (described | worded).items():
        if value:
            print(f"{label.capitalize():<14}{printable(', '.join(value) if isinstance(value, list) else str(value))}")


def pull(
    models: Annotated[list[str], typer.Argument(metavar="MODEL", help="A hub id, with :QUANT for one GGUF file.")],
    file: File = None,
) -> None:
    """Download or update a model from Hugging Face. Run it again to resume."""
    config = resolve(ServerConfig, {}, file)
    for model in models:
        download(model, config)


def rm(
    models: Annotated[list[str], _NAME],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Remove a model from the hub's cache, or one that was made from another. Other stores are never changed."""
    from stoker.checkpoint.leases import InUseError
    from stoker.checkpoint.library import check_removable, choose, list_library, remove

    for name in models:
        library = list_library()
        if not choose(name, library) and _discard_unfinished(name, yes):
            continue
        model = _named(name, library, guess=False)
        check_removable(model, library)
        what = "its name and settings" if model.recipe else f"{human(model.size)}, from the cache that programs share"
        _confirm(f"Remove {model.name} ({what})?", yes)
        try:
            remove(model, library)
        except InUseError:
            _unload(model.name, Remote(url, key))
            remove(model, library)
        logger.info("Removed %s", model.name)


def download(model: str, config: Config) -> None:
    from stoker.checkpoint.library import list_library
    from stoker.server import library

    with _progress() as report:
        path = library.pull(library.pullable(model), config, report)
    logger.info("Pulled %s", next((each.name for each in list_library() if each.source == str(path)), model))


@contextmanager
def _progress() -> Iterator["Report"]:
    """A bar for each large file on a terminal, and elsewhere a line for each tenth of it."""
    from rich import console, progress

    columns = progress.BarColumn(), progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
    label = progress.TextColumn("{task.description}", markup=False)
    terminal, tasks, tenths = console.Console(stderr=True), dict[Any, Any](), dict[Any, int]()
    with progress.Progress(
        label, *columns, progress.TimeRemainingColumn(), console=terminal, disable=not sys.stderr.isatty()
    ) as bars:

        def report(blob: "Blob", held: int) -> None:
            if blob not in tasks:
                tasks[blob] = bars.add_task(printable(blob.name), total=blob.size, completed=held, visible=False)
            if blob.size >= 2**20:
                bars.update(tasks[blob], completed=held, visible=True)
                if bars.disable and tenths.get(blob) != (tenth := 10 * held // blob.size):
                    tenths[blob] = tenth
                    logger.info("%s: %d%% of %s", printable(blob.name), 100 * held // blob.size, human(blob.size))

        yield report


def _described(models: "list[Listed]", config: ServerConfig) -> Iterator[dict[str, Any]]:
    """A model fits if it would with nothing else running."""
    from stoker.planning.devices import find_hardware
    from stoker.server.library import examine
    from stoker.server.protocols.ollama.models import details_of
    from stoker.system.resources import memory_limit

    machine = find_hardware(config)
    machine = replace(machine, ram=memory_limit(), gpus=tuple(replace(gpu, free=gpu.total) for gpu in machine.gpus))
    for model in models:
        basics, entry = {"name": model.name, "size": model.size, "store": model.store}, examine(model, config, machine)
        try:
            if isinstance(entry, str):
                raise ModelError(entry)
            facts, shown = entry.facts, details_of(entry, model.name)
        except StokerError as error:
            yield basics | {"problem": str(error)}
            continue
        abilities = [_ABILITIES.get(each, each) for each in shown["capabilities"]]
        if facts.generates and not facts.chat_template:
            abilities[0] = "complete"
        yield basics | {
            "problem": None,
            "format": f"{facts.container} {facts.weight_format}",
            "architecture": facts.architecture,
            "parameters": facts.parameters_text,
            "context": entry.context,
            "abilities": abilities + ["rerank or classify"] * facts.classifies,
            "fits": not entry.misfit,
            "misfit": entry.misfit,
            "defaults": shown["parameters"].splitlines()[1:],
            "system": shown.get("system"),
            "source": model.recipe.base if model.recipe else model.source,
        }


def _fit(described: dict[str, Any]) -> str:
    return "yes" if described["fits"] else "no"


def _named(name: str, library: "list[Listed]", *, guess: bool) -> "Listed":
    from stoker.checkpoint.library import choose
    from stoker.config.sources import closest

    if model := choose(name, library, guess=guess):
        return model
    if tagged := [each.name for each in library if (each.repository or "").lower() == name.lower()]:
        raise ModelError(f"{name} has several files; name one of {', '.join(tagged)}")
    meant = closest(name, (each.name for each in library))
    raise ModelError(f"{name} is not in the library; " + (f"did you mean {meant}?" if meant else "see `stoker list`"))


def _confirm(question: str, yes: bool) -> None:
    if not yes and not sys.stdin.isatty():
        raise ConfigError("there is no terminal at which to ask first; pass --yes")
    if not yes:
        typer.confirm(printable(question), abort=True, err=True)


def _unload(name: str, server: Remote) -> None:
    """If it is a server of the library that has it. One that was given the model would miss it."""
    if server.library_stats():
        logger.info("Waiting for the server at %s to unload %s", server.url, name)
        with suppress(StokerError):  # the removal says what is wrong
            server.post("/v1/models/unload", {"model": name})


def _discard_unfinished(name: str, yes: bool) -> bool:
    from stoker.checkpoint.hub_name import parse_hub_name
    from stoker.checkpoint.pull import unfinished

    hub = parse_hub_name(name)
    if not hub or not (files := unfinished(hub.id)):
        return False
    _confirm(f"Discard the {human(sum(each.stat().st_size for each in files))} of unfinished pulls of {hub.id}?", yes)
    for file in files:
        with writing(file):
            file.unlink(missing_ok=True)
    logger.info("Discarded the unfinished pulls of %s", hub.id)
    return True
