"""Summaries as rows of text, for the terminal and for a page."""

from collections.abc import Sequence
from typing import Any

from stoker.checkpoint.decision_settings import DecisionSettings
from stoker.decisions.trust import CERTAINTY
from stoker.system.textfile import Json

_FEW = 5
# A row's title, its format, and the path to its figure in a summary.
_QUALITY = [
    ("Questions", "d", "count"),
    ("Accuracy", ".3f", "accuracy"),
    ("Accuracy, 95% interval", ".3f", "accuracy_interval"),
    ("NLL", ".3f", "nll"),
    ("NLL before calibration", ".3f", "uncalibrated.nll"),
    ("Brier", ".3f", "brier"),
    ("ECE", ".3f", "ece"),
    ("ECE before calibration", ".3f", "uncalibrated.ece"),
    ("Share that needs no review", ".3f", "trusted.share"),
    ("Accuracy of that share", ".3f", "trusted.accuracy"),
    ("OpenDecisions capability", ".1f", "capability"),
    ("OpenDecisions intelligence", ".1f", "intelligence"),
    ("OpenDecisions calibration", ".1f", "calibration"),
    ("Share escalated to thinking", ".3f", "thinking.escalated"),
    ("Accuracy without thinking", ".3f", "thinking.direct_accuracy"),
    ("Agreement with thinking", ".3f", "thinking.agreement"),
    ("AUROC of disagreement", ".3f", "thinking.disagreement_auroc"),
    ("Thinking tokens a question", ".0f", "thinking.mean_tokens"),
]
_SPEED = [
    ("Decisions a second", ".1f", "decisions_per_second"),
    ("Requests in flight", "d", "concurrency"),
    ("Latency p50, ms", ".0f", "latency_ms.p50"),
    ("Latency p90, ms", ".0f", "latency_ms.p90"),
    ("Latency p99, ms", ".0f", "latency_ms.p99"),
]


def figure(summary: Json, path: str) -> Any:
    """None if the summary has nothing at that dotted path."""
    value: Any = summary
    for name in path.split("."):
        value = (value or {}).get(name)
    return value


def rows(summaries: Sequence[Json], *, speed: bool = True) -> list[list[str]]:
    """A title, then a cell for each summary. Figures that none has are left out."""
    table = []
    for title, spec, path in _QUALITY + _SPEED * speed:
        values = [figure(each, path) for each in summaries]
        if any(each is not None for each in values):
            table.append([title, *(_cell(each, spec) for each in values)])
    return table


def fitted_rows(settings: DecisionSettings) -> list[list[str]]:
    table = [[f"Temperature, {kind}", f"{each:.3f}"] for kind, each in settings.temperatures.items()]
    table += [
        [f"Temperature, {kind} after thinking", f"{each:.3f}"] for kind, each in settings.thinking_temperatures.items()
    ]
    threshold = (
        "not fitted without --thinking auto" if settings.thinking == "never" else f"{settings.thinking_threshold:.3f}"
    )
    table.append(["Threshold for thinking", threshold])
    if target := settings.target:
        table.append(["Accuracy target", f"{target.accuracy:g}, with {CERTAINTY:.0%} certainty"])
        table += [[f"Confidence needed, {id}", f"over {each:.4f}"] for id, each in target.thresholds.items()]
    return table


def findings(summary: Json) -> list[str]:
    """The first few of the report's lists."""
    # With its text, since a cell of several lines puts a spreadsheet's rows out of step with its file's lines.
    mistake = "line {line}, {question!r}: {label!r}, answered {answer!r}, for {0!r}"
    labels = [mistake.format(each["state"][:60], **each) for each in summary["mistakes"][:_FEW]]
    pairs = ["{count}: {options[0]!r} and {options[1]!r}".format_map(each) for each in summary["confusions"][:_FEW]]
    lists = {"Likeliest wrong labels": labels, "Most confused pairs": pairs}
    return ["\n  ".join((f"\n{title}", *lines)) for title, lines in lists.items() if lines]


def _cell(value: Any, spec: str) -> str:
    if isinstance(value, list):
        return " to ".join(format(each, spec) for each in value)
    return "-" if value is None else format(value, spec)
