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
    column: flags.Column = None,
    label_column: flags.LabelColumn = None,
    questions: flags.Questions = None,
    target_accuracy: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Mark for review all answers but those sure enough to have this accuracy."),
    ] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write an HTML report.")] = None,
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
    """Fit temperatures to held-out data, and the thresholds for review and for thinking."""
    from stoker.checkpoint.decision_settings import read_decision_settings, write_decision_settings
    from stoker.decisions.evaluation import calibration
    from stoker.decisions.evaluation.decider import Asking
    from stoker.decisions.evaluation.report import figures, page
    from stoker.decisions.evaluation.summary import summarize
    from stoker.decisions.evaluation.trial import sampled
    from stoker.decisions.labelled_table import Columns, read_examples
    from stoker.decisions.trained_on import held_out
    from stoker.tools.bench.report import check_writable

    if target_accuracy is not None and not 0 < target_accuracy < 1:
        raise ConfigError("--target-accuracy must be over 0 and under 1, so write 98% as 0.98")
    overrides = flags.overrides(thinking, None, thinking_budget, thinking_votes, orders, config.seed)
    asking = Asking(config, overrides, concurrency, model_name)
    (columns := Columns(column or (), label_column or (), questions)).require_table(data)
    labelled = read_examples(data, columns, lambda: asking.card.questions, show_progress)
    if report:
        flags.check_report(report, data)
    check_writable(output)
    try:
        earlier = read_decision_settings(output) if output.exists() and output.stat().st_size else None
    except ConfigError as error:
        raise ConfigError(f"{error}. It is not replaced: choose another output") from None
    examples = sampled(labelled if asking.is_remote else held_out(config, data, labelled), limit, config.seed or 0)
    fitted = calibration.calibrate(asking, data, examples, max_escalated, show_progress, target_accuracy)
    if earlier and earlier.layout != fitted.settings.layout:
        raise ConfigError(f"{output} is for a model with the layout {earlier.layout}; is MODEL the one that you tuned?")
    write_decision_settings(output, fitted.settings)
    summary = summarize(fitted.trial)
    print_table(figures.fitted_rows(fitted.settings) + figures.rows([summary], speed=False), labels=2)
    print(*figures.findings(summary), sep="\n")
    if report:
        page.write_evaluation(report, summary)
    use = "save it as decisions.json in its model's or adapter's folder" if config.lora else f"--decisions {output}"
    own = not config.lora and output.resolve() == Path(config.model, "decisions.json").expanduser().resolve()
    advice = "The model now uses the fit" if own else f"To use the fit: {use}"
    logging.getLogger("stoker").info("Those figures are on the data fitted to. %s", advice)
