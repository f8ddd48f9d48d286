"""How a long job tells its caller how far it is."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

Advance = Callable[[int], None]
Progress = Callable[[str, int], AbstractContextManager[Advance]]
"""Takes a stage's name and its total amount of work."""


def no_progress(stage: str, total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda _: None)


@contextmanager
def transient_bar(stage: str, total: int) -> Iterator[Advance]:
    """On stderr. It leaves nothing behind."""
    from rich import console, progress

    with progress.Progress(console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(stage, total=total)
        yield lambda amount: bar.advance(task, amount)
