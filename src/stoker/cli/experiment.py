import logging
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.terminal import print_table, show_progress

_MISSED = 3


def experiment(
    file: Annotated[Path, typer.Argument(metavar="PLAN", help="The plan, in TOML.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FOLDER", help="In place of the plan's output.")
    ] = None,
) -> None:
    """Choose a base, then tune, merge, calibrate and check it. A rerun redoes only what has changed."""
    from stoker.decisions.evaluation.report import figures
    from stoker.tune.experiment.plan import read_plan
    from stoker.tune.experiment.run import REPORT, compared_summaries, run_experiment

    plan = read_plan(file, output)
    results = run_experiment(plan, show_progress)
    columns = compared_summaries(results)
    print_table([["", *columns], *figures.rows(list(columns.values()))])
    for each in results["targets"]:
        value = "not measured" if each["value"] is None else f"{each['value']:.4g}"
        print(f"{'Met' if each['met'] else 'Missed'}: {each['name']} {each['wanted']} ({value})")
    logging.getLogger("stoker").info("The model is in %s, and the report in %s", results["model"], plan.output / REPORT)
    if not results["met"]:
        raise typer.Exit(_MISSED)
