"""The flags that `decide`, `eval`, `calibrate` and `tune` share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from stoker.errors import ConfigError

CONCURRENCY = 32

Labelled = Annotated[Path, typer.Argument(metavar="DATA", help="A labelled CSV or xlsx file, or JSON lines.")]
Column = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="A table's column of texts; may be repeated. Default: text.")
]
LabelColumn = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="A table's column of labels; may be repeated.")
]
Questions = Annotated[
    Path | None, typer.Option(metavar="FILE", help="JSON: what to ask of each row. Default: a tuned model's own.")
]
Thinking = Annotated[
    Literal["never", "always", "auto"] | None, typer.Option(help="When to reason first. Default: the model's setting.")
]
Threshold = Annotated[float | None, typer.Option(metavar="NUMBER", help="auto thinks under this confidence.")]
Budget = Annotated[int | None, typer.Option(metavar="N", help="The most tokens in a chain of reasoning.")]
Votes = Annotated[int | None, typer.Option(metavar="N", help="Chains of reasoning for each question.")]
Orders = Annotated[int | None, typer.Option(metavar="N", help="Average over this many orders of a choice's options.")]
Concurrency = Annotated[int, typer.Option(metavar="N", min=1, max=1024, help="Requests in flight.")]
Limit = Annotated[int | None, typer.Option(metavar="N", min=1, help="Use a random sample of this many lines.")]
ModelName = Annotated[str | None, typer.Option(metavar="NAME", help="Which of a server's models, or which --lora.")]
ApiKey = Annotated[str | None, typer.Option(metavar="KEY", envvar="STOKER_API_KEY", help="A server's key.")]


def overrides(
    thinking: str | None,
    thinking_threshold: float | None,
    thinking_budget: int | None,
    thinking_votes: int | None,
    orders: int | None,
    seed: int | None,
) -> dict[str, Any]:
    """Those that were given, as a request's fields."""
    return {name: value for name, value in locals().items() if value is not None}


def check_report(report: Path, data: Path) -> None:
    from stoker.system.journal import check_distinct
    from stoker.tools.bench.report import check_writable

    check_writable(report)
    check_distinct(report, data)
    if report.is_file() and report.stat().st_size and report.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"{report} exists, and is not an HTML file; choose another --report")
