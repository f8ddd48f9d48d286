from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.tables import print_table
from stoker.cli.terminal import print_error
from stoker.errors import ConfigError

_REGRESSED, _NOT_COMPARABLE = 1, 2


def compare(
    before: Annotated[Path, typer.Argument(metavar="A.json", help="The baseline.")],
    after: Annotated[Path, typer.Argument(metavar="B.json", help="The results to judge.")],
    threshold: Annotated[float, typer.Option(metavar="PERCENT", min=0, help="The least change that counts.")] = 10,
    anyway: Annotated[bool, typer.Option("--anyway", help="Compare across machines or workloads.")] = False,
) -> None:
    """Compare two saved results. Exits with 1 on a regression beyond noise, and 2 if they cannot be compared."""
    from stoker.tools.bench import compare as judge
    from stoker.tools.bench.report import read_report

    try:
        old, new = read_report(before), read_report(after)
        reasons, changes = judge.mismatches(old, new), judge.compare(old, new, threshold / 100)
        if not changes or (reasons and not anyway):
            cure = ". --anyway compares what they share" if changes else ""
            raise ConfigError(f"not compared: {'; '.join(reasons) or 'they hold no figures'}{cure}")
    except ConfigError as error:
        print_error(error)
        raise typer.Exit(_NOT_COMPARABLE) from None
    for note in (*reasons, *judge.differences(old.subject, new.subject)):
        print(f"Note: {note}")
    rows = [("", "", "A", "B", "change", "noise", "")]
    for each in changes:
        sizes = ("", "") if each.noise is None else (f"{each.after / each.before - 1:+.1%}", f"{each.noise:+.1%}")
        rows.append((each.case, each.metric, f"{each.before:.4g}", f"{each.after:.4g}", *sizes, each.verdict))
    print_table(rows, labels=2)
    if any(each.verdict == "regression" for each in changes):
        raise typer.Exit(_REGRESSED)
    if any(each.verdict == "not compared" for each in changes):
        raise typer.Exit(_NOT_COMPARABLE)
