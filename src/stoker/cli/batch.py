import logging
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.options import with_settings
from stoker.cli.terminal import show_progress
from stoker.config import Config

logger = logging.getLogger("stoker")


@with_settings
def batch(
    config: Config,
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="Requests in OpenAI's batch format, one a line.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where the results go.")],
) -> None:
    """Answer a file of requests. Run it again to resume."""
    from stoker.llm.loading import load_model
    from stoker.tools.batch import BatchFiles

    with closing(BatchFiles(config, source, output)) as files:
        total, done = len(files.lines), len(files.results.done)
        if done:
            logger.info("Resuming: %d of %d are already done", done, total)
        if files.pending:
            model = load_model(config, progress=sys.stderr.isatty())
            with closing(model), show_progress("Answering", total - done) as advance:
                files.run(model, lambda: advance(1))
        logger.info(
            "%d succeeded and %d failed; results are in %s", total - files.results.failed, files.results.failed, output
        )
