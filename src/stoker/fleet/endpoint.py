"""A route of the fleet's app."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from starlette.requests import Request

from stoker.server.http.bodies import Json
from stoker.server.protocol import Protocol


@dataclass(frozen=True)
class Call:
    """`params` has the query's and the path's. `body` is empty if none was sent."""

    request: Request
    params: Mapping[str, str]
    body: Json


@dataclass(frozen=True)
class Endpoint:
    """A view returns a Response, or anything that msgspec writes as JSON. A plain one runs on a thread.

    "key" needs the API key, if there is one, or the admin key. "admin" is also closed to pages on other origins.
    """

    method: str
    path: str
    view: Callable[[Call], object]
    access: Literal["public", "key", "admin"] = "key"


class Section(NamedTuple):
    """Endpoints whose errors have the shape of `protocol`, which is OpenAI's by default. Its routes are not used."""

    endpoints: Sequence[Endpoint]
    protocol: Protocol = Protocol(())
