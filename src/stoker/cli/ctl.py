"""`stoker ctl`: looks at a running server, and steers it."""

import json
import math
import os
from collections.abc import Callable
from typing import Annotated, Any

import typer

from stoker.cli.remote import DEFAULT_URL, Remote
from stoker.cli.terminal import plain_table
from stoker.config.schema import human
from stoker.config.server import split_name

app = typer.Typer(rich_markup_mode=None, no_args_is_help=True, help="Look at a running server, or steer it.")

Url = Annotated[str, typer.Option("--url", envvar="STOKER_URL", metavar="URL", help="The server.")]
Key = Annotated[str | None, typer.Option("--api-key", envvar="STOKER_API_KEY", metavar="KEY", help="Its key.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Name = Annotated[str, typer.Argument(metavar="MODEL", help="A name that `stoker ctl models` lists.")]


@app.command()
def stats(url: Url = DEFAULT_URL, key: Key = None, as_json: AsJson = False) -> None:
    """Show requests, tokens and memory."""
    _show(Remote(url, key).get("/v1/stats"), as_json, _stats_text)


@app.command()
def models(url: Url = DEFAULT_URL, key: Key = None, as_json: AsJson = False) -> None:
    """List the models, and which are loaded."""
    _show(Remote(url, key).get("/v1/stats")["models"], as_json, _models_text)


@app.command()
def flush(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="The model whose cache to flush. Default: every loaded model.")
    ] = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Forget the cached prefixes that no request is using, and erase every model's on disk."""
    reply = Remote(url, key).post("/v1/cache/flush", {"model": model})
    erased = "; erased the cache on disk" if reply.get("disk_erased") else ""
    _show(reply, as_json, lambda each: f"Flushed {', '.join(each['flushed']) or 'nothing: not loaded'}{erased}")


@app.command()
def load(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="One of the server's, or [NAME=]PATH of one on its machine to add.")
    ],
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Load a model now, unloading others if it needs their memory."""
    server, (name, source) = Remote(url, key), split_name(model)
    if os.path.exists(source) and model not in (each["name"] for each in server.get("/v1/stats")["models"]):
        path = os.path.abspath(source)  # the server has another working folder
        model = path if "=" in name else f"{name}={path}"
    _show(server.post("/v1/models/load", {"model": model}), as_json, "Loaded {name}".format_map)


@app.command()
def unload(model: Name, url: Url = DEFAULT_URL, key: Key = None, as_json: AsJson = False) -> None:
    """Unload a model, once its requests have finished."""
    _show(Remote(url, key).post("/v1/models/unload", {"model": model}), as_json, "Unloaded {name}".format_map)


def ps(url: Url = DEFAULT_URL, key: Key = None, as_json: AsJson = False) -> None:
    """List the models that a running server has loaded."""
    stats = Remote(url, key).get("/v1/stats")
    loaded = [each for each in stats["models"] if each["state"] not in ("unloaded", "failed")]

    def row(model: dict[str, Any]) -> tuple[object, ...]:
        left = "when memory is needed"
        if model["expires"] is not None:
            left = f"in {max(0, math.ceil((model['expires'] - stats['time']) / 60))} min, if idle"
        requests = model["running"] + model["waiting"] + model["awaiting_load"]
        return model["name"], model["state"], model["context"], _size(model["cache_used_bytes"]), requests, left

    heading = "NAME", "STATE", "CONTEXT", "KV CACHE", "REQUESTS", "UNLOADS"
    _show(loaded, as_json, lambda models: plain_table(heading, list(map(row, models))))


def _show(reply: Any, as_json: bool, as_text: Callable[[Any], str]) -> None:
    print(json.dumps(reply, indent=2) if as_json else as_text(reply))


def _stats_text(stats: dict[str, Any]) -> str:
    minutes = int(stats["time"] - stats["started"]) // 60
    heading = (
        f"stoker {stats['version']}, up {minutes // 60} h {minutes % 60} min, "
        f"{_size(stats['resident_bytes'])} resident; requests: {stats['requests']}, failed: {stats['failures']}"
    )
    rows = [
        (
            *(model[field] for field in ("name", "running", "waiting", "prompt_tokens")),
            f"{model['cached_tokens'] / model['prompt_tokens']:.0%}" if model["prompt_tokens"] else "-",
            model["generated_tokens"],
            f"{_size(model['cache_used_bytes'])} of {_size(model['cache_total_bytes'])}" if model["loaded"] else "-",
        )
        for model in stats["models"]
    ]
    return f"{heading}\n\n" + plain_table(
        ("MODEL", "RUNNING", "WAITING", "PROMPT", "CACHED", "GENERATED", "KV CACHE"), rows
    )


def _models_text(models: list[dict[str, Any]]) -> str:
    rows = [(each["name"], each["state"], each["context"], _size(each["share_bytes"])) for each in models]
    failures = [each["failure"] for each in models if each["failure"]]
    return "\n".join([plain_table(("MODEL", "STATE", "CONTEXT", "OF BUDGET"), rows), *failures])


def _size(size: int | None) -> str:
    return "-" if size is None else human(size)
