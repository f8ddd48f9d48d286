from pathlib import Path
from typing import Annotated

import typer

from stoker.cli import asking as flags
from stoker.cli.options import with_settings
from stoker.cli.terminal import show_progress
from stoker.config import Config


@with_settings
def decide(
    config: Config,
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="System One requests, one a line, or a CSV file.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where the answers go.")],
    questions: Annotated[Path | None, typer.Option(metavar="FILE", help="JSON: what to ask of each CSV row.")] = None,
    column: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="The column of texts; may be repeated. Default: text.")
    ] = None,
    thinking: flags.Thinking = None,
    thinking_threshold: flags.Threshold = None,
    thinking_budget: flags.Budget = None,
    thinking_votes: flags.Votes = None,
    orders: flags.Orders = None,
    concurrency: flags.Concurrency = flags.CONCURRENCY,
    model_name: flags.ModelName = None,
    api_key: flags.ApiKey = None,
) -> None:
    """Answer a file of typed questions. Run it again to resume. MODEL may be a server's URL."""
    from stoker.decisions.evaluation.bulk.outputs import decide_file
    from stoker.decisions.evaluation.decider import Asking

    overrides = flags.overrides(thinking, thinking_threshold, thinking_budget, thinking_votes, orders, config.seed)
    asking = Asking(config, overrides, concurrency, model_name, api_key)
    decide_file(asking, source, output, questions, column or (), show_progress)
