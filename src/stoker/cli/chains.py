from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.options import with_flags, with_settings
from stoker.cli.terminal import show_progress
from stoker.config import Config
from stoker.tune.settings import ChainSettings


@with_settings
@with_flags
def chains(
    config: Config,
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="Labelled questions, one request a line.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The same lines, with chains.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output file.")] = False,
    *,
    settings: ChainSettings,
) -> None:
    """Sample reasoning for labelled questions, and keep what ends right. Run it again to resume."""
    from stoker.tune.chains import make_chains

    report = make_chains(config, source, output, settings, overwrite=overwrite, progress=show_progress)
    print(*report.lines(), sep="\n")
