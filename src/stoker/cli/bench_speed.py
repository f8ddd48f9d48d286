from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stoker.cli.options import with_settings
from stoker.cli.progress import show_progress
from stoker.cli.tables import print_table, whole_numbers
from stoker.config import Config

if TYPE_CHECKING:
    from stoker.tools.bench.report import Case, Report

Output = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the results as JSON, for `bench compare`.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]
Rounds = Annotated[int, typer.Option(metavar="N", min=1, help="Times to measure each case.")]


@with_settings
def speed(
    config: Config,
    depth: Annotated[str, typer.Option(metavar="N,N", help="Tokens already in the context.")] = "0,1024",
    batch: Annotated[str, typer.Option(metavar="N,N", help="Sequences decoded together.")] = "1,8",
    prefill_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Tokens in each prefill.")] = 256,
    decode_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Steps in each decode.")] = 32,
    rounds: Rounds = 3,
    profile: Annotated[bool, typer.Option("--profile", help="Also give the time of each operation.")] = False,
    output: Output = None,
    as_json: AsJson = False,
) -> None:
    """Report prefill and decode speed, as a share of this machine's limits."""
    from stoker.tools.bench.report import check_writable, save_report
    from stoker.tools.bench.speed import Grid, measure_speed

    depths, batches = whole_numbers("--depth", depth, 0, 1 << 24), whole_numbers("--batch", batch, 1, 256)
    check_writable(output)
    grid = Grid(depths, batches, prefill_tokens, decode_tokens, rounds)
    report = measure_speed(config, grid, profile=profile, progress=show_progress)
    if as_json:
        print(report.to_json())
    else:
        _print(report)
    if output:
        save_report(report, output)


def _print(report: "Report") -> None:
    if limits := {name: f"{rate / 1e9:.0f}" for name, rate in report.limits.items()}:
        print(
            f"Limits: memory {limits['read_bytes_per_s']} GB/s; multiply-adds {limits['integer_macs_per_s']} G/s in "
            f"integers, {limits['float_macs_per_s']} G/s in floats ({report.subject['kernels']})\n"
        )
    print_table([("", "tokens/s", "range", "of memory", "of multiply-adds"), *map(_row, report.cases)])
    for case in report.cases:
        if total := sum(case.profile.values()):
            print()
            rows = [(name, f"{1e6 * seconds:.1f}", f"{seconds / total:.1%}") for name, seconds in case.profile.items()]
            print_table([(case.name, "µs a token", "share"), *rows])


def _row(case: "Case") -> tuple[str, ...]:
    rate = case.metrics["speed"]
    shares = (f"{case.details[key]:.0%}" if case.details else "-" for key in ("memory_share", "multiply_add_share"))
    return case.name, f"{rate.median:.1f}", f"{min(rate.rounds):.1f}–{max(rate.rounds):.1f}", *shares
