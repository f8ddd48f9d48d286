"""What a run made, and whether it learnt anything."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stoker.decisions.labelled import Example
from stoker.decisions.metrics import wilson_interval
from stoker.system.textfile import Json

logger = logging.getLogger("stoker")

_LEAST_GAIN = 0.02  # in NLL, as a share of it


@dataclass(frozen=True)
class Tuned:
    """`dev` has the metrics of `best_step`, whose weights were saved, after calibration, and `before` the first.

    `baseline` is the accuracy of each question's commonest label. Without dev data, `learnt` is None.
    """

    output: Path
    steps: int
    tokens: int
    computed_tokens: int
    seconds: float
    best_step: int
    dev: dict[str, float]
    before: dict[str, float]
    baseline: float | None

    @property
    def learnt(self) -> bool | None:
        if not self.dev:
            return None
        gained = self.dev["nll"] < (1 - _LEAST_GAIN) * self.before["nll"]
        return gained and (self.baseline is None or self.dev["accuracy"] > self.baseline)

    @property
    def result(self) -> Json:
        return {name: value for name, value in vars(self).items() if name != "output"} | {"learnt": self.learnt}


def majority_baseline(train: Sequence[Example], dev: Sequence[Example]) -> float:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for example in train:
        for id, gold in example.golds.items():
            counts[id][example.request.questions[id].keys[gold.label]] += 1
    asked = ((id, each.request.questions[id].keys, gold) for each in dev for id, gold in each.golds.items())
    right = [max(keys, key=counts[id].__getitem__) == keys[gold.label] for id, keys, gold in asked]
    return sum(right) / len(right)


def announce(tuned: Tuned, dev_lines: int, advice: str) -> None:
    """`advice` is for a run that learnt nothing."""
    if not tuned.dev:
        logger.warning("nothing was held out, so it is not known whether the model has learnt anything; see --dev")
        return
    before, after, baseline = tuned.before, tuned.dev, tuned.baseline
    losses = f"NLL {before['nll']:.3f} before and {after['nll']:.3f} after"
    if baseline is None:
        logger.info("On %d held-out lines: %s", dev_lines, losses)
    else:
        message = "On %d held-out lines: accuracy %.3f before and %.3f after, where the commonest label gets %.3f; %s"
        logger.info(message, dev_lines, before["accuracy"], after["accuracy"], baseline, losses)
    if not tuned.learnt:
        than = "the commonest label" if baseline is not None and after["accuracy"] <= baseline else "before"
        logger.warning("this run learnt nothing: the model does no better than %s. %s", than, advice)
    elif baseline is not None and wilson_interval(round(after["accuracy"] * dev_lines), dev_lines)[0] <= baseline:
        logger.warning("its lead over the commonest label could be chance, on so few held-out lines")
