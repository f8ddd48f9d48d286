"""How a long job tells its caller how far it is."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

T = TypeVar("T")

Advance = Callable[[int], None]
Progress = Callable[[str, int], AbstractContextManager[Advance]]
"""Takes a stage's name and its total amount of work."""
_MANY = 2000


def no_progress(stage: str, total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda _: None)


def tracked(items: Iterable[T], stage: str, total: int, progress: Progress) -> Iterator[T]:
    """For quick work on each of `items`, which is not worth showing if they are few."""
    with (progress if total >= _MANY else no_progress)(stage, total) as advance:
        for item in items:
            yield item
            advance(1)


@contextmanager
def transient_bar(stage: str, total: int) -> Iterator[Advance]:
    """On stderr. It leaves nothing behind."""
    from rich import console, progress

    with progress.Progress(console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(stage, total=total)
        yield lambda amount: bar.advance(task, amount)
