from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli import asking as flags
from stoker.cli.options import with_flags, with_settings
from stoker.cli.terminal import show_progress
from stoker.config import Config
from stoker.tune.settings import TuneSettings

_SETTINGS = ("model", "revision", "hf_token", "offline", "chat_template", "threads", "device", "dtype")


@partial(with_settings, only=_SETTINGS)
@with_flags
def tune(
    config: Config,
    train: Annotated[
        Path, typer.Argument(metavar="TRAIN", help="A labelled CSV or xlsx file, or JSON lines of questions or chats.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where the result goes.")],
    dev: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Held-out lines, to choose the best step and to calibrate.")
    ] = None,
    test: Annotated[Path | None, typer.Option(metavar="FILE", help="Only checked for overlap with the others.")] = None,
    column: flags.Column = None,
    label_column: flags.LabelColumn = None,
    questions: flags.Questions = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another run in the output folder.")] = False,
    *,
    settings: TuneSettings,
) -> None:
    """Tune a LoRA adapter, or an encoder's heads, on your own labels or chats. Run it again to resume."""
    from stoker.decisions.labelled_table import Columns
    from stoker.tune import run

    columns = Columns(column or (), label_column or (), questions)
    run.tune(
        config,
        train,
        output,
        settings,
        dev=dev,
        test=test,
        columns=columns,
        overwrite=overwrite,
        progress=show_progress,
    )
