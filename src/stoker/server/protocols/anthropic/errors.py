"""Errors in Anthropic's shape."""

from stoker.server.http.bodies import Json
from stoker.server.http.errors import Problem

NO_THREADS = "thread_unsupported_request"  # on which Anthropic's SDKs send the whole conversation
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def anthropic_error(problem: Problem) -> Json:
    kind = _TYPES.get(problem.status, "api_error" if problem.status >= 500 else "invalid_request_error")
    details = {"details": {"error_code": problem.code}} if problem.code == NO_THREADS else {}
    return {"type": "error", "error": {"type": kind, "message": problem.message, **details}, "request_id": None}
