"""The flags that `decide`, `eval` and `calibrate` share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

CONCURRENCY = 32

Labelled = Annotated[Path, typer.Argument(metavar="DATA", help="Labelled requests, one a line.")]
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
