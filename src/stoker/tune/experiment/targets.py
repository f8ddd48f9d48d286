"""The figures that a plan may set bounds on, and whether the tuned model keeps within them."""

from collections.abc import Mapping

from stoker.decisions.evaluation.decider import Json
from stoker.decisions.evaluation.report.figures import figure
from stoker.tune.experiment.tables import Bounds

_PLAIN = ("accuracy", "accuracy_gain", "nll", "brier", "ece", "capability", "intelligence", "calibration")
THINKING = ("escalated", "direct_accuracy", "agreement", "disagreement_auroc")
SHARES = ("accuracy", "accuracy_gain", "ece", *THINKING)
PATHS = {
    **{name: name for name in (*_PLAIN, "decisions_per_second")},
    **{name: f"thinking.{name}" for name in THINKING},
    **{f"latency_{name}_ms": f"latency_ms.{name}" for name in ("p50", "p90", "p99")},
}
# So that 0.7 - 0.4 is a gain of at least 0.3.
_ROUNDING = 1e-9


def check_targets(targets: Mapping[str, Bounds], base: Json, tuned: Json) -> list[Json]:
    """A figure that could not be measured misses its target."""
    figures = tuned | {"accuracy_gain": tuned["accuracy"] - base["accuracy"]}
    checked = []
    for name, bounds in targets.items():
        value, least, most = figure(figures, PATHS[name]), bounds.at_least, bounds.at_most
        met = value is not None and (least is None or value >= least - _ROUNDING)
        met = met and (most is None or value <= most + _ROUNDING)
        wanted = [f"{words} {each:g}" for words, each in (("at least", least), ("at most", most)) if each is not None]
        checked.append({"name": name, "wanted": " and ".join(wanted), "value": value, "met": met})
    return checked
