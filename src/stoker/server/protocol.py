"""What a protocol declares: its routes, the shape of its errors, and the framing of its streams."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from starlette.requests import Request

from stoker.llm.model import Model
from stoker.server.exchange import Exchange
from stoker.server.http.bodies import Json, model_named_in
from stoker.server.http.errors import Problem, openai_error
from stoker.server.http.framing import SSE
from stoker.server.library import Library
from stoker.server.pool import Pool
from stoker.server.prelude import Prelude

# "public" needs no key. "control" changes the server's state, and is closed to pages on other origins.
# So is "admin", which also needs the fleet's admin key, and "manage", which needs a key or a client on this machine.
Access = Literal["public", "key", "control", "manage", "admin"]


@dataclass(frozen=True)
class Call:
    """`params` has the query's and the path's. `body` is empty if none was sent."""

    request: Request
    params: Mapping[str, str]
    body: Json
    _library: Library | None = None

    @property
    def library(self) -> Library:
        assert self._library, "the fleet has no models of its own"
        return self._library

    @property
    def pool(self) -> Pool:
        return self.library.pool


@dataclass(frozen=True)
class Route:
    """A route that loads no model. An `async` view runs on the event loop, and a plain one on a thread.

    A view returns a Response, or anything that msgspec writes as JSON.
    """

    method: str
    path: str
    view: Callable[[Call], object]
    access: Access = "key"


@dataclass(frozen=True)
class ModelRoute:
    """A POST to the model that the body names, which is loaded first and kept until the answer is sent.

    `divert` may pick another route for a body that needs no model.
    """

    path: str
    handle: Callable[[Model, Json], Exchange | Json]
    divert: Callable[[Json], Route | None] = lambda body: None
    model_name: Callable[[Json], str | None] | None = None  # in place of its protocol's
    prelude: type[Prelude] | None = None  # if it can stream
    method: ClassVar[str] = "POST"
    access: ClassVar[Access] = "key"


@dataclass(frozen=True)
class Protocol:
    """`prefix` claims unknown paths, for their 404. A request that has `header` tries this protocol first."""

    routes: Sequence[Route | ModelRoute]
    error_body: Callable[[Problem], Json] = openai_error
    stream_type: str = SSE
    model_name: Callable[[Json], str | None] = model_named_in
    keep_alive: Callable[[Json], float | None] = lambda body: None  # the seconds that a request asks its model to stay
    prefix: str | None = None
    header: str | None = None
    refusal: Callable[[Exception], tuple[int, Json]] | None = None  # in place of `error_body`, to choose the status too
    request_id_header: str | None = None  # every response has it: as the request had it, or new
    open_to_local_apps: bool = False  # pages, desktop apps and containers on this machine need no flag
