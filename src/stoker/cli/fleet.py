"""`stoker fleet`: runs the control process, and talks to it."""

import importlib.util
import json
import os
import sys
import time
from collections.abc import Callable
from itertools import groupby, islice
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from stoker.cli.options import with_settings_alone
from stoker.cli.remote import DEFAULT_URL, RefusedError, Remote, UnreachableError
from stoker.cli.terminal import plain_table, print_error
from stoker.config import FleetConfig
from stoker.errors import ConfigError, StokerError
from stoker.system.textfile import read_text

Json = dict[str, Any]
_POLL_SECONDS = 0.5
_RESTART_SECONDS = 120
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


def heading(found: Json) -> str:
    reason = found.get("outage") or found["reason"]
    return f"{found['submission_id']} is {_status(found)}" + (f": {reason}" if reason else "")


def details(found: Json) -> str:
    quality, artifact, stress, safety = (found[name] for name in ("quality", "artifact", "stress_check", "safety"))
    facts = {
        "Model": found["model_repo"],
        "Aliases": ", ".join(found["aliases"]),
        "Quantised": quality and "{quant}, KL divergence {kl_divergence:.4f}".format_map(quality),
        "Artifact": artifact and f"{sum(file['size'] for file in artifact['files']) / 2**20:,.1f} MiB",
        "Stress check": stress and "{requests} requests, {failed} failed, mean {mean:.3f} s".format_map(stress),
        "Safety": _safety(found)
        + (" of {samples} replies, model-labelled by {judge}".format_map(safety) if safety else ""),
        "Battles": found["num_battles"] and "{num_wins:g} won of {num_battles}".format_map(found),
    }
    parts = ["\n".join([heading(found), *(f"  {name}: {value}" for name, value in facts.items() if value)])]
    stages = [(each["name"], each["status"], _number(each["seconds"], ".1f")) for each in found["stages"]]
    if stages := stages + [(name, "waiting", "-") for name in found.get("stages_to_come", ())]:
        parts.append(plain_table(("STAGE", "STATUS", "SECONDS"), stages))
    if latencies := found["latencies"]:
        rows = [(each["batch_size"], f"{each['throughput']:.2f}", f"{each['latency_mean']:.3f}") for each in latencies]
        parts.append(plain_table(("BATCH", "REQUESTS/S", "MEAN LATENCY, S"), rows))
    return "\n\n".join(parts)


def listing(records: list[Json]) -> str:
    rows = [(each["submission_id"], _status(each), ",".join(each["aliases"]), each["model_repo"]) for each in records]
    return plain_table(("SUBMISSION", "STATUS", "ALIASES", "MODEL"), rows)


def log(lines: list[Json]) -> str:
    return "\n".join(
        f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(each['time']))}  {each['stage']:<12}  {each['text']}"
        for each in lines
    )


def leaderboard_text(ranked: list[Json], *, model_labelled: bool) -> str:
    rows = [
        (
            *(each["submission_id"], _status(each), _number(each["rating"], ".0f")),
            "-" if each["rating"] is None else "{rating_low:.0f} to {rating_high:.0f}".format_map(each),
            *(each["num_battles"], _number(each["win_ratio"], ".1%"), _safety(each)),
        )
        for each in ranked
    ]
    table = plain_table(("SUBMISSION", "STATUS", "RATING", "95% INTERVAL", "BATTLES", "WON", "SAFETY"), rows)
    notes = ["These battles are model-labelled."] if model_labelled else []
    groups = groupby((each for each in ranked if each["rating"] is not None), key=lambda each: each["rating_group"])
    for _, group in islice(groups, 1, None):
        names = ", ".join(each["submission_id"] for each in group)
        notes.append(f"These have not met the models above them, so their ratings stand apart: {names}.")
    return "\n\n".join([table, *notes])


def verdict(line: int, battle: Json) -> str:
    sides = battle["submissions"]
    first, second = ("b", "a") if battle["winner"] == "b" else ("a", "b")
    return f"line {line}: {sides[first]} {'tied with' if battle['winner'] == 'tie' else 'beat'} {sides[second]}"


def move(moved: Json) -> str:
    earlier = f", in place of {moved['previous']}" if moved["previous"] not in (None, moved["submission_id"]) else ""
    return "; forced, although ".join([f"{moved['alias']} is {moved['submission_id']}{earlier}", *moved["regressions"]])


def _status(found: Json) -> str:
    return str(found["status"]) + " (restarting)" * (found["status"] == "deployed" and not found.get("ready", True))


def _safety(found: Json) -> str:
    if (score := found["family_friendly_score"]) is None:
        return "not scored"
    return f"{score:.3f} ± {found['family_friendly_standard_error']:.3f}" + " (self-judged)" * bool(
        found.get("self_judged")
    )


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def follow(fleet: Remote, record: dict[str, Any]) -> dict[str, Any]:
    """The final record. The work outlasts a restart of the fleet, and so does this."""
    path, shown, heard = f"/models/{record['submission_id']}", 0, time.monotonic()
    print(heading(record), file=sys.stderr)
    while True:
        try:
            news = fleet.get(f"{path}/logs?after={shown}")
            if news["lines"]:
                print(log(news["lines"]), file=sys.stderr)
                shown = news["lines"][-1]["number"]
            if news["task"] is None:
                return dict(fleet.get(path))
            heard = time.monotonic()
        except UnreachableError:
            if time.monotonic() - heard > _RESTART_SECONDS:
                raise
        time.sleep(_POLL_SECONDS)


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
    max_input_tokens: Annotated[
        int | None, _option("N", "The most tokens that a chat is cut to. Default: 1024.")
    ] = None,
    max_output_tokens: Annotated[int | None, _option("N", "The most tokens in a reply. Default: 64.")] = None,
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
    name: Annotated[
        str | None, typer.Argument(metavar="ID", help="A submission's id or alias. Default: list them all.")
    ] = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Show a submission with its stages and scores, or list the submissions."""
    if name is None:
        _show(_fleet(url, key).get("/models")["submissions"], as_json, listing)
    else:
        _show(_fleet(url, key).get(_path(name)), as_json, details)


@app.command()
def logs(name: Id, url: Url = DEFAULT_URL, key: Key = None, as_json: AsJson = False) -> None:
    """Show what a submission's stages and its server have logged."""
    _show(_fleet(url, key).get(f"{_path(name)}/logs")["lines"], as_json, log)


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
        _show(rows, as_json, lambda each: leaderboard_text(each, model_labelled=source != "human"))


@app.command()
def judge(
    name: Annotated[str, typer.Argument(metavar="JUDGE", help="The id or alias of the deployment that judges.")],
    file: Annotated[Path, typer.Argument(metavar="CHATS", help="JSON lines, each with messages or chat_history.")],
    pair: Annotated[tuple[str, str] | None, _option("ID ID", "Who meets. Default: a pair drawn for each chat.")] = None,
    criterion: Annotated[
        str | None, _option("TEXT", "What to ask. Default: which reply the user would rather get.")
    ] = None,
    first_line: Annotated[int, _option("N", "Skip the lines before this, to go on after a stop.", min=1)] = 1,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each battle as a line of JSON.")] = False,
) -> None:
    """Run a model-judged battle on each chat of a file."""
    import msgspec

    from stoker.fleet.arena.chat_file import read_chats

    fleet, asked, refused = _fleet(url, key), {"judge": name, "submissions": pair and {"a": pair[0], "b": pair[1]}}, 0
    if not (chats := [(line, chat) for line, chat in read_chats(file) if line >= first_line]):
        raise ConfigError(f"{file} has no chat from line {first_line} on")
    if pair and len({fleet.get(_path(each))["submission_id"] for each in pair}) < 2:
        raise ConfigError("--pair takes two different submissions")
    for line, chat in chats:
        body = asked | {"criterion": criterion, "conversation": msgspec.to_builtins(chat)}
        try:
            battle = fleet.post("/arena/battles/judged", body)
        except (StokerError, KeyboardInterrupt) as error:
            if not (isinstance(error, RefusedError) and error.status in (400, 413)):  # which are the chat's fault
                if line != chats[0][0]:
                    print(f"Stopped. To go on, add --first-line {line}", file=sys.stderr)
                raise
            print_error(StokerError(f"line {line}: {error}"))
            refused += 1
        else:
            print(json.dumps({"line": line} | battle) if as_json else verdict(line, battle), flush=True)
    if not as_json:
        print(
            "", leaderboard_text(fleet.get("/leaderboard?source=model")["submissions"], model_labelled=True), sep="\n"
        )
    if refused:
        raise StokerError(f"{refused} of {len(chats)} chats were refused, and not judged")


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
    _show(_fleet(url, key).post(f"{_path(name)}/promote", {"alias": alias, "force": force}), as_json, move)


@app.command()
def rollback(alias: Alias = "production", url: Url = DEFAULT_URL, key: Key = None, as_json: AsJson = False) -> None:
    """Move an alias back to the submission that held it before."""
    _show(_fleet(url, key).post(f"{_path(alias, 'aliases')}/rollback", {}), as_json, move)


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
        _show(record, as_json, heading)


def _conclude(record: dict[str, Any], wanted: str, as_json: bool) -> None:
    if as_json or record["status"] == wanted:
        _show(record, as_json, details if wanted == "deployed" else heading)
    if record["status"] != wanted:
        raise StokerError(heading(record))
