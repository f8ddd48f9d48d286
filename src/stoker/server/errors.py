"""Errors as an HTTP status and a body in OpenAI's shape."""

from typing import Any

from stoker.errors import EngineError, RequestError


class HttpError(RequestError):
    """A refusal whose status is not 400."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, param, code)
        self.status = status


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    if isinstance(error, RequestError):
        status = error.status if isinstance(error, HttpError) else 400
        return status, _body(str(error), "invalid_request_error", error.param, error.code)
    if isinstance(error, EngineError):
        return 503, _body(str(error), "server_error", None, "engine_error")
    return 500, _body("internal error; the server's log has the details", "server_error", None, None)


def _body(message: str, kind: str, param: str | None, code: str | None) -> dict[str, Any]:
    printable = message.encode(errors="replace").decode()
    return {"error": {"message": printable, "type": kind, "param": param, "code": code}}
