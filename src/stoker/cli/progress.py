import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from stoker.system.progress import Advance

logger = logging.getLogger("stoker")


@contextmanager
def show_progress(stage: str, total: int) -> Iterator[Advance]:
    """A bar on a terminal; elsewhere a line for each tenth."""
    from rich.console import Console
    from rich.progress import Progress

    done = 0
    with Progress(console=Console(stderr=True), refresh_per_second=2, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(stage, total=total)

        def advance(amount: int) -> None:
            nonlocal done
            done += amount
            bar.advance(task, amount)
            if bar.disable and 10 * done // total > 10 * (done - amount) // total:
                logger.info("%s: %d%%", stage, 100 * done // total)

        yield advance
