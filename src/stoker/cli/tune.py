from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.options import with_flags, with_settings
from stoker.config import Config
from stoker.tune.settings import TuneSettings

_SETTINGS = ("model", "revision", "hf_token", "offline", "chat_template", "threads", "device", "dtype")


@partial(with_settings, only=_SETTINGS)
@with_flags
def tune(
    config: Config,
    train: Annotated[Path, typer.Argument(metavar="TRAIN", help="Labelled questions, or chats, one a line.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where the adapter goes.")],
    dev: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Held-out lines, to choose the best step and to calibrate.")
    ] = None,
    test: Annotated[Path | None, typer.Option(metavar="FILE", help="Only checked for overlap with the others.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another run in the output folder.")] = False,
    *,
    settings: TuneSettings,
) -> None:
    """Tune a LoRA adapter on your own labels or chats. Run it again to resume."""
    from stoker.tune import run

    run.tune(config, train, output, settings, dev=dev, test=test, overwrite=overwrite)
