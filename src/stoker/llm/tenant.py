"""An engine as one tenant sees it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stoker.engine.interface import AnyEngine
from stoker.engine.request import Event, Request


class TenantEngine:
    """Salts whatever is submitted, so that no kind of job can leave that out."""

    def __init__(self, engine: AnyEngine, salt: bytes) -> None:
        self._engine, self._salt = engine, salt

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def submit(self, request: Request, sink: Callable[[Event], None]) -> None:
        self._engine.submit(replace(request, salt=self._salt), sink)
