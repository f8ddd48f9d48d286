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
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="A CSV or xlsx file, or requests, one a line.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Where the answers go: .jsonl, .csv or .xlsx.")
    ],
    questions: flags.Questions = None,
    column: flags.Column = None,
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
    from stoker.decisions.evaluation.bulk.run import decide_file
    from stoker.decisions.evaluation.decider import Asking
    from stoker.decisions.labelled_table import Columns

    overrides = flags.overrides(thinking, thinking_threshold, thinking_budget, thinking_votes, orders, config.seed)
    asking = Asking(config, overrides, concurrency, model_name, api_key)
    decide_file(asking, source, output, Columns(column or (), (), questions), show_progress)
