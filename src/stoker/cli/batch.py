import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.options import with_settings
from stoker.config import Config

logger = logging.getLogger("stoker")


@with_settings
def batch(
    config: Config,
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="Requests in OpenAI's batch format, one a line.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where the results go.")],
) -> None:
    """Answer a file of requests. Run it again to resume."""
    from stoker.batch.files import BatchFiles
    from stoker.runtime.model import Model

    with closing(BatchFiles(config, source, output)) as files:
        total, done = len(files.lines), len(files.results.done)
        if done:
            logger.info("Resuming: %d of %d are already done", done, total)
        if files.pending:
            model = Model.load(config, progress=sys.stderr.isatty())
            with closing(model.engine), _progress(done, total) as advance:
                files.run(model, advance)
        logger.info(
            "%d succeeded and %d failed; results are in %s", total - files.results.failed, files.results.failed, output
        )


@contextmanager
def _progress(done: int, total: int) -> Iterator[Callable[[], None]]:
    """A bar on a terminal; elsewhere a line for each tenth."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("", total=total, completed=done)

        def advance() -> None:
            nonlocal done
            done += 1
            bar.advance(task)
            if bar.disable and 10 * done // total > 10 * (done - 1) // total:
                logger.info("%d of %d done", done, total)

        yield advance
