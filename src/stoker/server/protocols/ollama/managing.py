"""The routes that change the library: `/api/pull`, `/api/create`, `/api/copy` and `/api/delete`."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse

from stoker.checkpoint.checkpoint import sampling_defaults
from stoker.checkpoint.hub_name import HubName, NoSuchModelError
from stoker.checkpoint.library import choose
from stoker.checkpoint.recipes import Recipe
from stoker.checkpoint.stores.manifest import Message, read_parameters
from stoker.engine.request import SamplingParams
from stoker.engine.validation import Limits, check_params
from stoker.errors import ConfigError, ModelError, RequestError, StokerError
from stoker.server import library
from stoker.server.http.bodies import Json, convert, whole, wire_names
from stoker.server.http.errors import HttpError
from stoker.server.http.framing import NDJSON, ndjson
from stoker.server.http.known import Fields
from stoker.server.protocol import Call
from stoker.server.protocols.ollama.fields import WIRE_NAMES, model_name

if TYPE_CHECKING:
    from stoker.checkpoint.pull import Blob

_NEWS_SECONDS, _SILENT_ROUNDS = 0.2, 25
_SUCCESS = {"status": "success"}
logger = logging.getLogger("stoker")


class _Streamed(msgspec.Struct):
    stream: bool = True


class _Create(_Streamed):
    base: str = msgspec.field(default="", name="from")
    system: str = ""
    messages: list[Message] = []
    parameters: dict[str, Any] = {}
    license: str | list[str] = []


class _Copy(msgspec.Struct):
    source: str
    destination: str


PULL_FIELDS = Fields(_Streamed, honoured="model name", harmless="insecure username password")
_FROM = "`from` with a model of the library"
_INSTEAD = {
    **dict.fromkeys(("files", "draft_files", "modelfile", "path", "remote_host"), _FROM),
    **dict.fromkeys(("quantize", "quantization", "draft_quantize"), "the setting quant"),
    **dict.fromkeys(("template", "renderer", "parser"), "the setting chat_template"),
    "adapters": "the setting lora",
}
CREATE_FIELDS = Fields(
    _Create, honoured="model name from", harmless="requires info", refused=dict.fromkeys(_INSTEAD, ()), instead=_INSTEAD
)


async def pull(call: Call) -> Response | Json:
    request = convert(call.body, _Streamed)
    PULL_FIELDS.check(call.body)
    call.library.check_served()
    news = _pulling(call, await asyncio.to_thread(library.pullable, _required_name(call.body)))
    if request.stream:
        return StreamingResponse(_as_lines(news), media_type=NDJSON, headers={"x-accel-buffering": "no"})
    async with aclosing(news):
        async for _ in news:
            if await call.request.is_disconnected():
                raise ClientDisconnect
    return _SUCCESS


async def _pulling(call: Call, hub: HubName) -> AsyncGenerator[Json, None]:
    """The download stops when this is closed. What it has by then is kept for the next."""
    lines: dict[str, Json] = {}
    left = threading.Event()

    def report(blob: "Blob", held: int) -> None:
        if left.is_set():
            raise StokerError("the client left")
        digest = f"sha256:{blob.digest}"
        lines[digest] = {"status": f"pulling {blob.name}", "digest": digest, "total": blob.size, "completed": held}

    work = asyncio.ensure_future(asyncio.to_thread(library.pull, hub, call.library.config, report))
    work.add_done_callback(lambda done: done.cancelled() or done.exception())  # nobody may be left to ask
    try:
        yield (last := {"status": "pulling manifest"})
        silent = 0
        while lines or not work.done():
            await asyncio.wait([work], timeout=_NEWS_SECONDS)
            fresh, silent = [lines.pop(digest) for digest in list(lines)], silent + 1
            for line in fresh or [last] * (silent >= _SILENT_ROUNDS):
                last, silent = line, 0
                yield line
        work.result()
    except StokerError as error:
        logger.warning("%s", error)
        raise HttpError(404 if isinstance(error, NoSuchModelError) else 500, str(error), "model") from None
    finally:
        left.set()
    logger.info("Pulled   %s", hub.id)
    await call.library.refresh()
    yield _SUCCESS


async def _as_lines(news: AsyncGenerator[Json, None]) -> AsyncIterator[bytes]:
    try:
        async with aclosing(news):
            async for line in news:
                yield ndjson(line)
    except HttpError as error:
        yield ndjson({"error": str(error)})


async def create(call: Call) -> Response | Json:
    request = convert(call.body, _Create)
    CREATE_FIELDS.check(call.body)
    if not request.base:
        raise RequestError("from is required, and names a model of the library", "from")
    base = _derived(call, _required_name(call.body), request.base)
    licenses = [request.license] if isinstance(request.license, str) else request.license
    recipe = msgspec.structs.replace(
        base,
        system=request.system or base.system,
        messages=request.messages or base.messages,
        parameters=base.parameters | {key: whole(each) for key, each in request.parameters.items() if each is not None},
        license=[*base.license, *filter(None, licenses)],
    )
    await _save(call, recipe)
    return Response(ndjson(_SUCCESS), media_type=NDJSON) if request.stream else _SUCCESS


async def copy(call: Call) -> Response:
    request = convert(call.body, _Copy)
    await _save(call, _derived(call, request.destination, request.source))
    return Response()


async def delete(call: Call) -> Response:
    await call.library.remove(_required_name(call.body))
    return Response()


def _required_name(body: Json) -> str:
    if not (name := model_name(body)):
        raise RequestError("model is required", "model")
    return name


def _derived(call: Call, name: str, source: str) -> Recipe:
    """The same model by another name. Only a made model is ever replaced."""
    base = call.library.named(source)
    if base.store == "settings":
        raise RequestError(f"{base.name} is named in the settings file, so give {name} a table there", "model")
    call.pool.find(base.name, aliases=False)  # stoker can run it
    taken = choose(name, call.library.listing)
    if not taken.recipe if taken else name in call.pool.names:
        raise HttpError(409, f"the name {name!r} is taken by a model that was not made here", "model")
    return msgspec.structs.replace(base.recipe, name=name) if base.recipe else Recipe(name=name, base=base.as_base)


async def _save(call: Call, recipe: Recipe) -> None:
    try:
        preset, ignored = read_parameters(recipe.parameters, "parameters")
        if ignored:
            raise RequestError(f"parameters.{ignored[0]} is not supported", "parameters", "unsupported_parameter")
        with wire_names({name: each.replace("options.", "parameters.") for name, each in WIRE_NAMES.items()}):
            check_params(SamplingParams(**preset.params, stop=preset.stops), Limits(0, 0, 0))
        sampling_defaults(preset.params, "parameters")
        await asyncio.to_thread(recipe.save)
    except ModelError as error:
        raise RequestError(str(error), "model") from None
    except ConfigError as error:
        raise HttpError(500, str(error)) from None
    await call.library.refresh()
