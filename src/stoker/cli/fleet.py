"""`stoker fleet`: runs the control process, and talks to it."""

import importlib.util
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from stoker.cli import fleet_text
from stoker.cli.fleet_follow import follow
from stoker.cli.fleet_submission import read_submission
from stoker.cli.options import with_settings_alone
from stoker.cli.remote import DEFAULT_URL, Remote
from stoker.config import FleetConfig
from stoker.errors import ConfigError, StokerError

app = typer.Typer(rich_markup_mode=None, no_args_is_help=True, help="Take models from checkpoint to ranked deployment.")

Url = Annotated[str, typer.Option("--url", envvar="STOKER_URL", metavar="URL", help="The fleet.")]
Key = Annotated[
    str | None,
    typer.Option(
        "--admin-key",
        "--api-key",
        envvar=["STOKER_ADMIN_KEY", "STOKER_API_KEY"],
        metavar="KEY",
        help="Changes need its admin key. Default: STOKER_ADMIN_KEY, or else STOKER_API_KEY.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Id = Annotated[str, typer.Argument(metavar="ID", help="A submission's id or alias.")]
Alias = Annotated[str, typer.Argument(metavar="ALIAS", help="A name that clients ask for.")]
Wait = Annotated[bool, typer.Option("--wait", help="Show the log until it is deployed, and exit with 1 if it fails.")]
Unalias = Annotated[bool, typer.Option("--force", help="Even if it holds an alias, which is then removed.")]


def _option(metavar: str, text: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False, **more)


@app.command()
@with_settings_alone
def serve(config: FleetConfig) -> None:
    """Run the control API, the release pipeline, the gateway and the arena."""
    if not all(map(importlib.util.find_spec, ("alembic", "dbos", "obstore", "sqlalchemy"))):
        raise ConfigError("stoker fleet serve needs its extra: pip install 'stoker[fleet]'")
    from stoker.fleet import startup

    startup.serve(config)


@app.command()
def submit(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="A model, an adapter, or a submission's JSON file.")
    ] = None,
    file: Annotated[Path | None, _option("FILE", "A submission's JSON file. MODEL and flags override it.")] = None,
    name: Annotated[str | None, _option("NAME", "What its id begins with. Default: from MODEL.")] = None,
    quant: Annotated[str | None, _option("FORMAT", "As for `stoker quantize --to`, or none.")] = None,
    best_of: Annotated[int | None, _option("N", "Replies to sample and choose among. Default: 8.")] = None,
    reward_model: Annotated[str | None, _option("MODEL", "What chooses: a model, default or likelihood.")] = None,
    max_input_tokens: Annotated[int | None, _option("N", "Default: 1024.")] = None,
    max_output_tokens: Annotated[int | None, _option("N", "Default: 64.")] = None,
    hf_token: Annotated[str | None, _option("TOKEN", "For a private model.", envvar="STOKER_HF_TOKEN")] = None,
    wait: Wait = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Submit a model or an adapter, to be quantised, deployed, checked and ranked."""
    fields = {"model_name": name, "quant": quant, "reward_model": reward_model, "hf_token": hf_token}
    params = {"best_of": best_of, "max_input_tokens": max_input_tokens, "max_output_tokens": max_output_tokens}
    body, fleet = read_submission(model, file, fields, params), _fleet(url, key)
    _see_through(fleet, fleet.post("/models/submit", body), wait, as_json)


@app.command()
def status(
    name: Annotated[str | None, typer.Argument(metavar="ID", help="Default: list them all.")] = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Show a submission with its stages and scores, or list the submissions."""
    if name is None:
        _show(_fleet(url, key).get("/models")["submissions"], as_json, fleet_text.listing)
    else:
        _show(_fleet(url, key).get(_path(name)), as_json, fleet_text.record)


@app.command()
def logs(name: Id, url: Url = DEFAULT_URL, key: Key = None, as_json: AsJson = False) -> None:
    """Show what a submission's stages and its server have logged."""
    _show(_fleet(url, key).get(f"{_path(name)}/logs")["lines"], as_json, fleet_text.log)


@app.command()
def leaderboard(
    source: Annotated[str, typer.Option(metavar="human|model", help="Whose votes.")] = "human",
    csv: Annotated[bool, typer.Option("--csv", help="Print every column, as CSV.")] = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Rank the submissions by their battles."""
    fleet, query = _fleet(url, key), f"?source={quote(os.fsencode(source))}"
    if csv and as_json:
        raise ConfigError("choose either --csv or --json")
    if csv:
        print(fleet.get_text(f"/leaderboard.csv{query}"), end="")
    else:
        rows = fleet.get(f"/leaderboard{query}")["submissions"]
        _show(rows, as_json, lambda each: fleet_text.leaderboard(each, model_labelled=source == "model"))


@app.command()
def promote(
    name: Id,
    alias: Alias = "production",
    force: Annotated[bool, typer.Option("--force", help="Even if its speed or safety has regressed.")] = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Move an alias to a submission."""
    _show(_fleet(url, key).post(f"{_path(name)}/promote", {"alias": alias, "force": force}), as_json, fleet_text.move)


@app.command()
def rollback(alias: Alias = "production", url: Url = DEFAULT_URL, key: Key = None, as_json: AsJson = False) -> None:
    """Move an alias back to the submission that held it before."""
    _show(_fleet(url, key).post(f"{_path(alias, 'aliases')}/rollback", {}), as_json, fleet_text.move)


@app.command()
def deactivate(
    name: Id, force: Unalias = False, url: Url = DEFAULT_URL, key: Key = None, as_json: AsJson = False
) -> None:
    """Stop a submission's server once its requests have ended, and keep its artifact."""
    _conclude(_fleet(url, key).post(f"{_path(name)}/deactivate", {"force": force}), "inactive", as_json)


@app.command()
def redeploy(name: Id, wait: Wait = False, url: Url = DEFAULT_URL, key: Key = None, as_json: AsJson = False) -> None:
    """Deploy a submission again, from its artifact."""
    fleet = _fleet(url, key)
    _see_through(fleet, fleet.post(f"{_path(name)}/redeploy", {}), wait, as_json)


@app.command()
def teardown(
    name: Id, force: Unalias = False, url: Url = DEFAULT_URL, key: Key = None, as_json: AsJson = False
) -> None:
    """Remove a submission's server and its artifact. Its record and its votes stay."""
    _conclude(_fleet(url, key).post(f"{_path(name)}/teardown", {"force": force}), "torndown", as_json)


def _fleet(url: str, key: str | None) -> Remote:
    return Remote(url, key, key_hint="the right key; set STOKER_ADMIN_KEY, or see --admin-key")


def _path(name: str, collection: str = "models") -> str:
    if not name or "/" in name:
        raise ConfigError(f"{name!r} is not an id or an alias; `stoker fleet status` lists them")
    return f"/{collection}/{quote(os.fsencode(name))}"


def _show(reply: Any, as_json: bool, as_text: Callable[[Any], str]) -> None:
    print(json.dumps(reply, indent=2) if as_json else as_text(reply))


def _see_through(fleet: Remote, record: dict[str, Any], wait: bool, as_json: bool) -> None:
    if wait:
        _conclude(follow(fleet, record), "deployed", as_json)
    else:
        _show(record, as_json, fleet_text.heading)


def _conclude(record: dict[str, Any], wanted: str, as_json: bool) -> None:
    if as_json or record["status"] == wanted:
        _show(record, as_json, fleet_text.record if wanted == "deployed" else fleet_text.heading)
    if record["status"] != wanted:
        raise StokerError(fleet_text.heading(record))
