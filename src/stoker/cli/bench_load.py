from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from stoker.cli.bench_speed import AsJson, Output, Rounds
from stoker.cli.progress import show_progress
from stoker.cli.tables import print_table, whole_numbers
from stoker.errors import StokerError

if TYPE_CHECKING:
    from stoker.tools.bench.report import Report


def load(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server, such as http://127.0.0.1:8000.")],
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the first that it lists.")] = None,
    concurrency: Annotated[str, typer.Option(metavar="N,N", help="Clients at once.")] = "1,2,4,8",
    prompt_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Common words in a prompt.")] = 64,
    max_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Tokens in a reply.")] = 64,
    requests: Annotated[int, typer.Option(metavar="N", min=1, help="Requests of each client in a round.")] = 1,
    rounds: Rounds = 3,
    endpoint: Annotated[Literal["chat", "completions"], typer.Option(help="The route to call.")] = "chat",
    timeout: Annotated[float, typer.Option(metavar="SECONDS", min=0.001, help="When a request has failed.")] = 600,
    api_key: Annotated[str | None, typer.Option(metavar="KEY", envvar="STOKER_API_KEY", help="Its key.")] = None,
    output: Output = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Save a plot as .png, .svg or .pdf.")] = None,
    as_json: AsJson = False,
) -> None:
    """Report latency and throughput of any OpenAI-compatible server, at several levels of concurrency."""
    from stoker.tools.bench.load import Sweep, measure_load
    from stoker.tools.bench.report import check_writable, save_report

    check_writable(output)
    if plot:
        from stoker.tools.bench.plot import check_suffix, plot_load

        check_suffix(plot)
        check_writable(plot)
    levels = whole_numbers("--concurrency", concurrency, 1, 4096)
    sweep = Sweep(url, model, endpoint, levels, prompt_tokens, max_tokens, requests, rounds, timeout, api_key)
    report = measure_load(sweep, show_progress)
    if as_json:
        print(report.to_json())
    else:
        _print(report)
    if output:
        save_report(report, output)
    if plot:
        plot_load(report, plot)
    if failed := sum(case.failed for case in report.cases):
        raise StokerError(f"{failed} of the requests failed; the figures are of the others alone")


def _print(report: "Report") -> None:
    from stoker.tools.bench.load import PERCENTILES, TIMES

    rows = [
        ["", "", "", *(f"{kind.replace('_', ' ')}, ms" for kind in TIMES), ""],
        ["clients", "tokens/s", "requests/s", *[" / ".join(f"p{each}" for each in PERCENTILES)] * 3, "failed"],
    ]
    for case in report.cases:
        rates = [f"{case.metrics[name].median:.2f}" if case.metrics else "-" for name in ("throughput", "request_rate")]
        times = [[case.details.get(f"{kind}_p{each}") for each in PERCENTILES] for kind in TIMES]
        cells = [" / ".join("-" if each is None else f"{1000 * each:.0f}" for each in some) for some in times]
        rows.append([f"{case.details['clients']:g}", *rates, *cells, f"{case.failed} of {case.details['requests']:g}"])
    print_table(rows, labels=0)
    for case in report.cases:
        for cause, count in case.failures.items():
            print(f"With {case.name}, {count} failed: {cause}")
