from typing import Annotated

import typer

from stoker.cli.options import with_settings
from stoker.config import Config


@with_settings
def embed(
    config: Config,
    texts: Annotated[int, typer.Option(metavar="N", min=1, help="Texts of mixed lengths.")] = 1000,
    rounds: Annotated[int, typer.Option(metavar="N", min=1, help="Times that each way embeds them all.")] = 3,
) -> None:
    """Compare embedding speed with transformers' on the CPU, as stored and with --quant (default: q8_0)."""
    from stoker.tools.bench.embedding import measure_embedding

    tokens, speeds = measure_embedding(config, texts, rounds)
    print(f"{texts} texts, {tokens} tokens")
    for each in speeds:
        ratio = f"{each.ratio:.2f}x ({each.spread[0]:.2f} to {each.spread[1]:.2f})"
        print(f"{each.name:<30}{each.texts_a_second:8.1f} texts/s  {ratio}  lowest cosine {each.cosine:.5f}")
