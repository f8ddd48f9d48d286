from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.options import with_settings
from stoker.cli.terminal import show_progress
from stoker.config import Config


@partial(with_settings, only=("model", "revision", "hf_token", "offline", "threads"))
def quantize(
    config: Config,
    to: Annotated[
        str,
        typer.Option(
            metavar="FORMAT", help="q8_0, q6_k, q5_k, q4_k, q4_0, nvfp4, or a llama.cpp name such as Q4_K_M or f16."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The GGUF file to write.")],
    calibration: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text that shows which weights matter most.")
    ] = None,
    chunks: Annotated[int, typer.Option(metavar="N", min=1, help="Calibrate on at most N chunks of 512 tokens.")] = 64,
) -> None:
    """Write a model as a quantised GGUF file."""
    from stoker.tools.quantize.run import quantize_model

    quantize_model(config, to, output, calibration=calibration, chunks=chunks, progress=show_progress)
