"""What the rest of stoker may ask of an engine, on a thread or in a child process."""

from collections.abc import Callable, Mapping
from typing import Protocol

from stoker.engine.request import Event, Request
from stoker.engine.stats import Stats


class AnyEngine(Protocol):
    """Every method may be called from any thread. Arguments, results and events are plain data."""

    max_model_len: int
    vocab_size: int
    uses_marks: bool
    defaults: Mapping[str, float]  # the model's own sampling settings

    @property
    def healthy(self) -> bool:
        """It may turn true again, when a child process has been restarted."""

    def check(self, request: Request) -> None: ...

    def submit(self, request: Request, sink: Callable[[Event], None]) -> None:
        """`sink` is called on one of the engine's threads, and must not block."""

    def abort(self, request_id: str) -> None: ...

    def stats(self) -> Stats: ...

    def flush_cache(self) -> None: ...

    def close(self) -> None: ...
