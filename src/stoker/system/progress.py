"""How a long job tells its caller how far it is."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

T = TypeVar("T")

Advance = Callable[[int], None]
Progress = Callable[[str, int], AbstractContextManager[Advance]]
"""Takes a stage's name and its total amount of work."""
_MANY, _MANY_BYTES = 2000, 4 << 20


def no_progress(stage: str, total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda _: None)


def tracked(items: Iterable[T], stage: str, total: int, progress: Progress) -> Iterator[T]:
    """For quick work on each of `items`, which is not worth showing if they are few."""
    with (progress if total >= _MANY else no_progress)(stage, total) as advance:
        for item in items:
            yield item
            advance(1)


class _Counted(io.RawIOBase):
    def __init__(self, file: io.BufferedIOBase, advance: Advance) -> None:
        self._file, self._advance = file, advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._advance(count := self._file.readinto(buffer))
        return count


@contextmanager
def reading(file: Any, size: int, progress: Progress) -> Iterator[io.BufferedReader]:
    """A binary `file` that shows how much of it has been read, unless it is small."""
    with (progress if size >= _MANY_BYTES else no_progress)("Reading", size) as advance:
        yield io.BufferedReader(_Counted(file, advance))


@contextmanager
def transient_bar(stage: str, total: int) -> Iterator[Advance]:
    """On stderr. It leaves nothing behind."""
    from rich import console, progress

    with progress.Progress(console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(stage, total=total)
        yield lambda amount: bar.advance(task, amount)
