import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.options import with_settings
from stoker.cli.progress import show_progress
from stoker.config import Config

app = typer.Typer(rich_markup_mode=None, no_args_is_help=True, help="Measure a model.")

_FIGURES = {
    "perplexity": ("Perplexity", ".4f"),
    "base_perplexity": ("Base perplexity", ".4f"),
    "perplexity_ratio": ("Perplexity ratio", ".4f"),
    "kl_divergence": ("KL divergence", ".6f"),
    "top_token_agreement": ("Top-token agreement", ".2%"),
}


@app.command()
@with_settings
def quality(
    config: Config,
    text: Annotated[Path, typer.Option(metavar="FILE", help="The text to score.")],
    against: Annotated[str | None, typer.Option(metavar="BASE", help="A model to compare with, run as stored.")] = None,
    chunks: Annotated[int | None, typer.Option(metavar="N", min=1, help="Score only the first N chunks.")] = None,
    context: Annotated[int, typer.Option(metavar="N", min=8, help="Tokens in a chunk.")] = 512,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Report perplexity and, against another model, KL divergence and top-token agreement."""
    from stoker.tools.bench.quality import measure_quality

    result = measure_quality(config, text, against=against, context=context, chunks=chunks, progress=show_progress)
    if as_json:
        print(json.dumps({"model": config.model, "against": against, "context": context} | dataclasses.asdict(result)))
        return
    print(f"{'Scored':<21}{result.scored_tokens} tokens, in {result.chunks} chunks of {context}")
    for field, (label, style) in _FIGURES.items():
        if estimate := getattr(result, field):
            print(f"{label:<21}{estimate.value:{style}} ± {estimate.standard_error:{style}}")
