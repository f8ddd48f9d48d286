"""How a long job tells its caller how far it is."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

Advance = Callable[[int], None]
Progress = Callable[[str, int], AbstractContextManager[Advance]]
"""Takes a stage's name and its total amount of work."""


def no_progress(stage: str, total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda _: None)
