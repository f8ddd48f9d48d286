import logging
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli import asking as flags
from stoker.cli.options import with_settings
from stoker.cli.terminal import print_table, show_progress
from stoker.config import Config
from stoker.errors import ConfigError


@with_settings
def calibrate(
    config: Config,
    data: flags.Labelled,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="For --decisions, or a model's own decisions.json.")
    ],
    limit: flags.Limit = None,
    thinking: flags.Thinking = None,
    thinking_budget: flags.Budget = None,
    thinking_votes: flags.Votes = None,
    max_escalated: Annotated[
        float, typer.Option(metavar="SHARE", min=0, max=1, help="The most questions that auto may think about.")
    ] = 1.0,
    orders: flags.Orders = None,
    concurrency: flags.Concurrency = flags.CONCURRENCY,
    model_name: flags.ModelName = None,
) -> None:
    """Fit temperatures to held-out data, and with --thinking auto the threshold for thinking."""
    from stoker.checkpoint.decision_settings import read_decision_settings, write_decision_settings
    from stoker.decisions.evaluation import calibration
    from stoker.decisions.evaluation.decider import Asking
    from stoker.decisions.evaluation.report import figures
    from stoker.decisions.evaluation.summary import summarize
    from stoker.decisions.evaluation.trial import sampled
    from stoker.decisions.labelled import read_labelled
    from stoker.tools.bench.report import check_writable

    examples = sampled(read_labelled(data), limit, config.seed or 0)
    check_writable(output)
    try:
        earlier = read_decision_settings(output) if output.exists() and output.stat().st_size else None
    except ConfigError as error:
        raise ConfigError(f"{error}. It is not replaced: choose another output") from None
    overrides = flags.overrides(thinking, None, thinking_budget, thinking_votes, orders, config.seed)
    asking = Asking(config, overrides, concurrency, model_name)
    fitted = calibration.calibrate(asking, data, examples, max_escalated, show_progress)
    if earlier and earlier.layout != fitted.settings.layout:
        raise ConfigError(f"{output} is for a model with the layout {earlier.layout}; is MODEL the one that you tuned?")
    write_decision_settings(output, fitted.settings)
    print_table(figures.fitted_rows(fitted.settings) + figures.rows([summarize(fitted.trial)], speed=False), labels=2)
    use = "save it as decisions.json in its model's or adapter's folder" if config.lora else f"--decisions {output}"
    logging.getLogger("stoker").info("Those figures are on the data fitted to. To use the fit: %s", use)
