"""A completion that ends by its lines: at one that is indented too little, or at the first to end after a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from stoker.engine.interface import AnyEngine
from stoker.engine.request import Delta, Event, Request
from stoker.llm.job import Job


class LineLimitedJob(Job):
    """Of one choice. A limit of 0 is none."""

    def __init__(self, engine: AnyEngine, request: Request, least_indent: int, seconds: float) -> None:
        super().__init__(engine, [request])
        self._least_indent, self._seconds = least_indent, seconds
        self._indent: int | None = None  # of a line that has nothing else yet

    @contextmanager
    def running(self, wake: Callable[[], object], *, each_event: bool) -> Iterator[None]:
        try:
            with super().running(wake, each_event=each_event):
                yield
        finally:
            self._engine.abort(self.requests[0].id)  # the engine knows nothing of these limits

    def _record(self, index: int, wake: Callable[[], object], each_event: bool, event: Event) -> None:
        if isinstance(event, Delta) and (end := self._end_within(event)) is not None:
            event = replace(event, text=event.text[:end], finish_reason="length", stop_reason=None)
        super()._record(index, wake, each_event, event)

    def _end_within(self, delta: Delta) -> int | None:
        for at, character in enumerate(delta.text):
            if self._indent is not None and character in " \t":
                self._indent += 1
                continue
            if self._indent is not None and self._indent < self._least_indent:
                return at
            if character == "\n" and 0 < self._seconds < delta.decode_seconds:
                return at + 1
            self._indent = 0 if character == "\n" else None
        return None
