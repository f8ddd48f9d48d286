"""The web page. Its files hold nothing private, so they need no key; the page asks for one when the API does."""

from importlib.resources import files

from starlette.responses import Response

from stoker.server.http.errors import HttpError
from stoker.server.page.mathematics import draw_formulas
from stoker.server.protocol import Call, Protocol, Route

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# With Trusted Types and no policy, the browser itself refuses to turn any string into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",  # no-referrer would let a browser send `Origin: null` to the API
    "cache-control": "no-cache",
}


def asset(name: str, package: str = __name__) -> Response:
    """A file of the package's `assets` folder."""
    for file in (files(package) / "assets").iterdir():
        if file.name == name and (media_type := _TYPES.get(name.rpartition(".")[2])):
            return Response(file.read_bytes(), headers=_HEADERS, media_type=media_type)
    raise HttpError(404, f"the page has no file {name!r:.100}")


def _file(call: Call) -> Response:
    return asset(call.params.get("file", "index.html"))


PROTOCOL = Protocol(
    [
        Route("GET", "/", _file, "public"),
        Route("GET", "/assets/{file}", _file, "public"),
        Route("POST", "/page/formulas", draw_formulas),
    ]
)
