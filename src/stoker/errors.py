"""Errors whose message is meant for the user: one line that names the cause."""

from collections.abc import Sequence
from typing import Any


class StokerError(Exception):
    """The base of every error that stoker raises on purpose."""


class ConfigError(StokerError, ValueError):
    """A setting is invalid, or cannot be met on this machine."""


class ModelError(StokerError):
    """A model is missing, partial, corrupt or unsupported."""


class RequestError(StokerError, ValueError):
    """A request cannot be served as it stands. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class EngineError(StokerError):
    """The engine failed, or was closed, while it held a request."""


class DeadEndError(EngineError):
    """A request's grammar left no way on. The fault is the request's own, and the engine is sound."""


class InvalidReplyError(EngineError):
    """The model finished an answer, or a call of a strict tool, that breaks its schema.

    Unless it was streamed, `completions` has the result of each prompt, with None for those that failed.
    """

    def __init__(self, message: str, completions: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.completions = completions
