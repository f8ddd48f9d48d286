"""decisions.json: how a model's decisions are read out, and their calibration."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from stoker.errors import ConfigError
from stoker.system.textfile import read_text, write_text

VERSION = 1

QuestionType = Literal["noul", "choice", "score"]
PromptOrder = Literal["state_first", "question_first"]
Temperatures = dict[QuestionType, Annotated[float, Meta(ge=1e-3, le=1e3)]]

QUESTION_TYPES: tuple[QuestionType, ...] = get_args(QuestionType)
# What a request may set for itself.
OVERRIDES = ("orders", "thinking", "thinking_threshold", "thinking_budget", "thinking_votes", "seed")


class AccuracyTarget(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Answers meet `accuracy` if their confidence is over the threshold of their question's id. Some have none."""

    accuracy: Annotated[float, Meta(gt=0, lt=1)]
    thresholds: dict[str, Annotated[float, Meta(ge=0, le=1)]]

    def needs_review(self, question: str, confidence: float) -> bool:
        return question not in self.thresholds or confidence <= self.thresholds[question]


class DecisionSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A type without a temperature has its pointer head's, or 1. `orders` is how many orders of a choice are averaged.

    `auto` thinks about a question whose confidence, after the temperature, is under `thinking_threshold`.
    `questions` are the fixed ones that the model was tuned on, as a request gives them.
    """

    layout: PromptOrder = "state_first"
    orders: Annotated[int, Meta(ge=1, le=64)] = 1
    temperatures: Temperatures = {}
    thinking: Literal["never", "always", "auto"] = "never"
    thinking_threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5
    thinking_budget: Annotated[int, Meta(ge=1)] = 512
    thinking_votes: Annotated[int, Meta(ge=1, le=64)] = 1
    thinking_temperatures: Temperatures = {}
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    target: AccuracyTarget | None = None
    questions: dict[str, dict[str, Any]] | None = None


def read_decision_settings(path: Path) -> DecisionSettings:
    return parse_decision_settings(read_text(path), path)


def parse_decision_settings(text: str, source: Path) -> DecisionSettings:
    try:
        fields = json.loads(text)
        version = fields.pop("version", None) if isinstance(fields, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError('it must be a JSON object with "version": 1')
        if version > VERSION:
            raise ValueError(f"it has version {version}, and this stoker reads {VERSION}; upgrade stoker")
        return msgspec.convert(fields, DecisionSettings)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ConfigError(f"{source} cannot be read as decision settings: {error!s:.300}") from None


def write_decision_settings(path: Path, settings: DecisionSettings) -> None:
    """Atomic, and never a file that could not be read again."""
    fields = msgspec.to_builtins(settings, enc_hook=float)  # numpy's floats
    fields = {name: value for name, value in fields.items() if value is not None}
    try:
        msgspec.convert(fields, DecisionSettings)
    except msgspec.ValidationError as error:
        raise ConfigError(f"cannot write {path}: {error}") from None
    write_text(path, json.dumps({"version": VERSION, **fields}, indent=2) + "\n")
