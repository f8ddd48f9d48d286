"""What the rest of stoker may ask of an engine, on a thread or in a child process."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from stoker.engine.cache.blocks import CacheLimit
from stoker.engine.request import Event, Request


@dataclass(frozen=True, slots=True)
class Stats:
    """`running` and `waiting` count sequences. The cache's idle bytes are part of its used bytes.

    `cached_tokens` are those of `prompt_tokens` that were not computed, and `accepted_tokens` are those of
    `drafted_tokens` that were right.
    """

    running: int = 0
    waiting: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    cache_used_bytes: int = 0
    cache_idle_bytes: int = 0
    cache_total_bytes: int = 0
    compute_seconds: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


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

    def limit_cache(self, limit: CacheLimit) -> None:
        """It does not wait."""

    def flush_cache(self) -> None: ...

    def close(self) -> None: ...
