"""Shows how training goes: a bar on a terminal, and elsewhere a line for each tenth."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn

logger = logging.getLogger("stoker")

Show = Callable[[float, str], None]
"""Takes the share that is done, and what to say of it."""


@contextmanager
def training_meter(done: float, *, shown: bool) -> Iterator[Show]:
    columns = "Tuning", BarColumn(), TaskProgressColumn(), "{task.description}"
    on_terminal = shown and sys.stderr.isatty()
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2, disable=not on_terminal) as bar:
        task = bar.add_task("", total=1)

        def show(progress: float, status: str) -> None:
            nonlocal done
            bar.update(task, completed=progress, description=status)
            if shown and not on_terminal and int(10 * progress) > int(10 * done):
                logger.info("Tuning: %d%%, %s", 100 * progress, status)
            done = progress

        yield show


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
