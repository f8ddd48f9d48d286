"""The fleet's web views. They hold nothing private, and take their style and helpers from the server's page."""

from starlette.responses import Response

from stoker.server.page import asset
from stoker.server.protocol import Call, Route


def _own(call: Call) -> Response:
    return asset(call.params["file"], __name__)


ROUTES = [
    Route("GET", "/", lambda call: asset("index.html", __name__), "public"),
    Route("GET", "/assets/fleet/{file}", _own, "public"),
    Route("GET", "/assets/{file}", lambda call: asset(call.params["file"]), "public"),
]
