"""Charts as SVG, to be set in a page."""

import io
from collections.abc import Mapping, Sequence

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from stoker.system.textfile import Json

_BLUE, _GREY = "#2563eb", "#8b929e"


def reliability(summary: Json) -> Markup:
    figure = Figure(figsize=(4.6, 5.2), layout="constrained")
    curve, counts = figure.subplots(2, sharex=True, height_ratios=(4, 1))
    curve.plot([0, 1], [0, 1], color="black", linewidth=0.7, linestyle="--")
    for name, of, colour in (("Before calibration", summary["uncalibrated"], _GREY), ("As served", summary, _BLUE)):
        if of:
            low, count, forecast, observed = (
                [each[key] for each in of["reliability"]] for key in ("low", "count", "forecast", "observed")
            )
            curve.plot(forecast, observed, color=colour, linewidth=1, label=f"{name}, ECE {of['ece']:.3f}")
            curve.scatter(
                forecast, observed, [10 + 250 * each / of["count"] for each in count], colour, clip_on=False, zorder=3
            )
            counts.bar(low, count, 1 / summary["bins"], align="edge", color=colour, alpha=0.6, edgecolor="white")
    curve.set(xlim=(0, 1), ylim=(0, 1), ylabel="Share that is right")
    curve.legend(loc="lower center", bbox_to_anchor=(0.5, 1.02), frameon=False)
    counts.set(xlabel="Probability of the answer", ylabel="Answers")
    return _svg(figure)


def escalation(thinking: Json) -> Markup:
    figure, axes = _panel("Share escalated, least confident first", "Accuracy")
    shares, accuracies = ([each[key] for each in thinking["curve"]] for key in ("escalated", "accuracy"))
    axes.plot(shares, accuracies, color=_BLUE, marker="o", markersize=3)
    axes.set_xlim(0, 1)
    return _svg(figure)


def losses(curves: Mapping[str, Sequence[tuple[int, float]]]) -> Markup:
    """Each curve is a list of steps and their losses."""
    figure, axes = _panel("Step", "Loss")
    for name, points in curves.items():
        if points:
            axes.plot(
                *zip(*points, strict=True),
                label=name,
                linewidth=1.2,
                marker="o" if len(points) < 12 else "",
                markersize=4,
            )
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return _svg(figure)


def _panel(across: str, up: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.6, 3.4), layout="constrained")
    return figure, figure.add_subplot(xlabel=across, ylabel=up)


def _svg(figure: Figure) -> Markup:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup("<svg" + text.getvalue().partition("<svg")[2])
