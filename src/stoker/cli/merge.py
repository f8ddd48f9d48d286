from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from stoker.cli.options import with_settings
from stoker.cli.terminal import show_progress
from stoker.config import Config


@partial(with_settings, only=("model", "revision", "hf_token", "offline"))
def merge(
    config: Config,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where the merged model goes.")],
    dtype: Annotated[
        Literal["auto", "f32", "bf16", "f16"], typer.Option(help="The type of its weights. auto is the base's.")
    ] = "auto",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier merge in that folder.")] = False,
) -> None:
    """Fold the adapter MODEL into its base, as a Hugging Face folder."""
    from stoker.tune.merge import merge

    merge(config, output, dtype=dtype, overwrite=overwrite, progress=show_progress)
