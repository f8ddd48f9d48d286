"""A route of the fleet's app."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from starlette.requests import Request

from stoker.server.bodies import Json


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
