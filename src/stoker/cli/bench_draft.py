from typing import TYPE_CHECKING, Annotated

import typer

from stoker.cli.options import with_settings
from stoker.config import Config

if TYPE_CHECKING:
    from stoker.tools.bench.decoding import Comparison

_Tokens = Annotated[int, typer.Option(metavar="N", min=8, help="Tokens in each reply.")]
_Rounds = Annotated[int, typer.Option(metavar="N", min=1, help="Replies to time each way.")]


@with_settings
def draft(config: Config, tokens: _Tokens = 200, rounds: _Rounds = 5) -> None:
    """Compare decode speed with and without --draft (default: ngram), on a copy-and-edit task and on free prose."""
    from stoker.tools.bench.speculation import measure_speculation

    for result in measure_speculation(config, tokens, rounds):
        same = "the same output" if result.identical else "OTHER OUTPUT"
        print(f"{result.task:<15}{_line(result.speeds)}; {result.accepted} of {result.drafted} guesses right; {same}")


@with_settings
def schema(config: Config, tokens: _Tokens = 200, rounds: _Rounds = 5) -> None:
    """Compare decode speed with and without a JSON schema."""
    from stoker.tools.bench.structured import measure_structured

    print(f"{'JSON schema':<15}{_line(measure_structured(config, tokens, rounds))}")


def _line(speeds: "Comparison") -> str:
    least, most = speeds.spread
    return f"{speeds.ratio:.2f}x ({least:.2f} to {most:.2f}): {speeds.changed:.1f} tokens/s against {speeds.plain:.1f}"
