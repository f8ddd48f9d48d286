import json
import logging
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli import asking as flags
from stoker.cli.bench import AsJson
from stoker.cli.options import with_settings
from stoker.cli.terminal import print_table, show_progress
from stoker.config import Config


@with_settings
def eval(
    config: Config,
    data: flags.Labelled,
    column: flags.Column = None,
    label_column: flags.LabelColumn = None,
    questions: flags.Questions = None,
    as_json: AsJson = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The HTML report. Default: DATA's name with .report.html, here.")
    ] = None,
    no_report: Annotated[bool, typer.Option("--no-report", help="Write no HTML report.")] = False,
    bins: Annotated[int, typer.Option(metavar="N", min=1, max=1000, help="The bins of ECE.")] = 15,
    shuffle_options: Annotated[
        bool, typer.Option("--shuffle-options", help="Give each choice's options in a random order.")
    ] = False,
    limit: flags.Limit = None,
    thinking: flags.Thinking = None,
    thinking_threshold: flags.Threshold = None,
    thinking_budget: flags.Budget = None,
    thinking_votes: flags.Votes = None,
    orders: flags.Orders = None,
    concurrency: flags.Concurrency = flags.CONCURRENCY,
    model_name: flags.ModelName = None,
    api_key: flags.ApiKey = None,
) -> None:
    """Measure how right, and how well calibrated, a model's decisions are. MODEL may be a server's URL."""
    from stoker.decisions.evaluation.decider import Asking
    from stoker.decisions.evaluation.report import figures, page
    from stoker.decisions.evaluation.summary import summarize
    from stoker.decisions.evaluation.trial import run_trial, sampled, with_options_shuffled
    from stoker.decisions.labelled_table import Columns, read_examples
    from stoker.decisions.trained_on import unseen

    overrides = flags.overrides(thinking, thinking_threshold, thinking_budget, thinking_votes, orders, config.seed)
    asking = Asking(config, overrides, concurrency, model_name, api_key)
    (columns := Columns(column or (), label_column or (), questions)).require_table(data)
    labelled = read_examples(data, columns, lambda: asking.card.questions, show_progress)
    examples = sampled(labelled, limit, config.seed or 0)
    examples = with_options_shuffled(examples, config.seed or 0) if shuffle_options else examples
    if report := None if no_report else report or Path(f"{data.stem}.report.html"):
        flags.check_report(report, data)
    with closing(asking.open()) as decider:
        if not asking.is_remote and (seen := len(examples) - len(unseen(config, examples))):
            logging.getLogger("stoker").warning("the model was tuned on %d of these %d lines", seen, len(examples))
        summary = summarize(run_trial(asking, decider, data, examples, show_progress), bins)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_table(figures.rows([summary]), labels=2)
        print(*figures.findings(summary), sep="\n")
    if report:
        page.write_evaluation(report, summary)
        logging.getLogger("stoker").info("The report is in %s", report)
