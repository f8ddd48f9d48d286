"""The fleet's web views. They hold nothing private, and take their style and helpers from the server's page."""

from starlette.responses import Response

from stoker.fleet.endpoint import Call, Endpoint
from stoker.server.page import asset


def _own(call: Call) -> Response:
    return asset(call.params["file"], __name__)


ENDPOINTS = [
    Endpoint("GET", "/", lambda call: asset("index.html", __name__), "public"),
    Endpoint("GET", "/assets/fleet/{file}", _own, "public"),
    Endpoint("GET", "/assets/{file}", lambda call: asset(call.params["file"]), "public"),
]
