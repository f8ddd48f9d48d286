import statistics
from typing import Annotated

import typer

from stoker.cli.options import with_settings
from stoker.config import Config


@with_settings
def decide(
    config: Config,
    questions: Annotated[int, typer.Option(metavar="N", min=2, help="Questions to compare with one.")] = 8,
    state_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Tokens that the questions share.")] = 600,
    question_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Each question's own tokens.")] = 25,
    rounds: Annotated[int, typer.Option(metavar="N", min=1, help="Requests to time each way.")] = 5,
) -> None:
    """Compare the time of several typed questions about one state with the time of one."""
    from stoker.tools.bench.decisions import measure_forking

    result = measure_forking(config, state_tokens, question_tokens, questions, rounds)
    print(f"{'Prompt':<15}a state of {result.state_tokens} tokens, and questions of {result.question_tokens}")
    for cost in (result.one, result.many):
        label = f"{cost.questions} question{'s' * (cost.questions > 1)}"
        print(f"{label:<15}{statistics.median(cost.seconds):.3f} s, {cost.computed_tokens} tokens computed")
    print(f"{'Ratio':<15}{result.ratio:.2f}x ({min(result.ratios):.2f} to {max(result.ratios):.2f})")
