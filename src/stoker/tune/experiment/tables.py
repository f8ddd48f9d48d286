"""The tables of a plan that are the experiment's own. The others are the settings of tuning and of the engine."""

from dataclasses import dataclass
from typing import Annotated, Literal

from stoker.config.schema import About
from stoker.decisions.evaluation.decider import CONCURRENCY
from stoker.decisions.metrics import BINS


@dataclass(frozen=True, kw_only=True)
class Top:
    version: Annotated[int, About("The plan's format.", least=1)] = 1
    models: Annotated[tuple[str, ...], About("The candidate bases.")]
    output: Annotated[str | None, About("The folder for all that is made.")] = None
    choose_by: Annotated[Literal["accuracy", "nll"], About("The dev figure that decides; the other breaks ties.")] = (
        "accuracy"
    )


@dataclass(frozen=True, kw_only=True)
class Data:
    train: Annotated[str, About("Labelled lines to learn from.")]
    dev: Annotated[str, About("Labelled lines for every choice, and for calibration.")]
    test: Annotated[str, About("Labelled lines for the final figures.")]


@dataclass(frozen=True, kw_only=True)
class Probe:
    limit: Annotated[int | None, About("Use a sample of this many dev lines.", least=1)] = None


@dataclass(frozen=True, kw_only=True)
class Smoke:
    steps: Annotated[int, About("Steps of the trial run; 0 leaves it out.", least=0)] = 2


@dataclass(frozen=True, kw_only=True)
class Merge:
    dtype: Annotated[Literal["auto", "f32", "bf16", "f16"], About("The merged weights' type.")] = "auto"


@dataclass(frozen=True, kw_only=True)
class Calibrate:
    thinking: Annotated[Literal["never", "always", "auto"], About("When to reason first.")] = "never"
    thinking_budget: Annotated[int | None, About("The most tokens in a chain.", least=1)] = None
    thinking_votes: Annotated[int | None, About("Chains for each question.", least=1, most=64)] = None
    max_escalated: Annotated[float, About("The most questions that auto may think about.", least=0, most=1)] = 1.0
    orders: Annotated[int | None, About("Orders of a choice's options to average.", least=1, most=64)] = None


@dataclass(frozen=True, kw_only=True)
class Evaluate:
    bins: Annotated[int, About("The bins of ECE.", least=1, most=1000)] = BINS
    shuffle_options: Annotated[bool, About("Give each choice's options in a random order.")] = False
    concurrency: Annotated[int, About("Requests in flight.", least=1, most=1024)] = CONCURRENCY


@dataclass(frozen=True, kw_only=True)
class Bounds:
    at_least: Annotated[float | None, About("The least that meets the target.")] = None
    at_most: Annotated[float | None, About("The most that meets the target.")] = None
