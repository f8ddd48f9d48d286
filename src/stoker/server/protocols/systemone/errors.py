"""Errors with the statuses and in the shapes that TypeSafe's API gives them."""

from stoker.decisions.questions import ShapeError
from stoker.server.http.bodies import Json
from stoker.server.http.errors import problem_of

_TYPES = {
    "api_usage_error": "api_usage_error",
    "model_not_found": "api_usage_error",
    "context_length_exceeded": "max_tokens_exceeded",
    "invalid_api_key": "authentication_error",
}


def refusal(error: Exception) -> tuple[int, Json]:
    problem = problem_of(error)
    if isinstance(error, ShapeError):
        return 422, {"detail": [{"type": error.code, "loc": ["body", *error.location], "msg": error.problem}]}
    if problem.code == "invalid_json":
        return 422, {"detail": [{"type": "json_invalid", "loc": ["body"], "msg": problem.message}]}
    if problem.code in _TYPES:
        status = 400 if problem.status == 404 else problem.status
        return status, {"detail": {"error_type": _TYPES[problem.code], "message": problem.message}}
    return problem.status, {"detail": problem.message}
