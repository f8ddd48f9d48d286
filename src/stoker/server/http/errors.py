"""Errors as an HTTP status and a cause, and as a body in OpenAI's shape."""

from typing import Any, NamedTuple

from stoker.errors import EngineError, InvalidReplyError, RequestError, StokerError

_TYPES = {429: "rate_limit_error"}


class HttpError(RequestError):
    """A refusal whose status is not 400."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, param, code)
        self.status = status


class Problem(NamedTuple):
    """What a client may be told of an error, for each protocol to put in its own shape."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None


def problem_of(error: Exception) -> Problem:
    message = str(error).encode(errors="replace").decode()
    if isinstance(error, RequestError):
        return Problem(error.status if isinstance(error, HttpError) else 400, message, error.param, error.code)
    if isinstance(error, InvalidReplyError):
        return Problem(422, message, code="invalid_reply")
    if isinstance(error, EngineError):
        return Problem(503, message, code="engine_error")
    return Problem(
        500, message if isinstance(error, StokerError) else "internal error; the server's log has the details"
    )


def openai_error(problem: Problem) -> dict[str, Any]:
    kind = "server_error" if problem.status >= 500 else _TYPES.get(problem.status, "invalid_request_error")
    return {"error": {"message": problem.message, "type": kind, "param": problem.param, "code": problem.code}}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    problem = problem_of(error)
    return problem.status, openai_error(problem)
