"""The files of a run, read and checked before any model is touched."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from textwrap import shorten
from typing import Any, Self

import numpy as np

from stoker.decisions.labelled import overlap, read_example
from stoker.errors import ConfigError
from stoker.system.textfile import json_lines, parse_lines
from stoker.tune.chats import Chat, chat_overlap, read_chat
from stoker.tune.decisions import varying_questions
from stoker.tune.settings import TuneSettings
from stoker.tune.terms import Encoded

logger = logging.getLogger("stoker")

Encoder = Callable[[Any, np.random.Generator], Encoded]


@dataclass(frozen=True)
class DataFile:
    """`items` are all chats, or all labelled examples."""

    path: Path
    items: Sequence[Any]
    digest: str

    @classmethod
    def read(cls, path: Path, objective: str) -> Self:
        digest, chats = hashlib.sha256(), None if objective == "auto" else objective == "chat"

        def parse(line: int, record: dict[str, Any]) -> object:
            nonlocal chats
            chats = "messages" in record if chats is None else chats
            digest.update(ascii(record).encode())
            return (read_chat if chats else read_example)(line, record)

        return cls(path, json_lines(path, parse), digest.hexdigest())


def check_apart(files: Iterable[DataFile], settings: TuneSettings) -> None:
    """Each of `files` is held out from those before it."""
    for seen, other in combinations(files, 2):
        if lines := (chat_overlap if isinstance(seen.items[0], Chat) else overlap)(seen.items, other.items):
            problem = (
                f"{len(lines)} of the {len(other.items)} lines of {other.path} are also in {seen.path} "
                f"(line {shorten(', '.join(map(str, lines)), 200, placeholder=' …')}), so scores on it will be too high"
            )
            if not settings.allow_overlap:
                raise ConfigError(f"{problem}; remove them, or pass --allow-overlap (in a plan, train.allow_overlap)")
            logger.warning("%s", problem)


def fitted_to(train: DataFile, settings: TuneSettings) -> TuneSettings:
    """With the objective and the layout chosen."""
    objective, layout = settings.objective, settings.layout
    if isinstance(train.items[0], Chat):
        return replace(settings, objective="chat")
    has_chains = any(gold.chains for example in train.items for gold in example.golds.values())
    if objective == "auto":
        objective = "joint" if has_chains else "label"
    if objective == "joint" and not has_chains:
        raise ConfigError(f"the objective joint needs chains, and {train.path} has none; `stoker chains` makes them")
    if layout == "auto":
        names = {name for example in train.items for name in example.golds}
        one_question = len(names) == 1 and not shuffled_questions(train, settings) | varying_questions(train.items)
        layout = "question_first" if one_question and objective != "pointer" else "state_first"
    return replace(settings, objective=objective, layout=layout)


def shuffled_questions(train: DataFile, settings: TuneSettings) -> set[str]:
    asked = (each for example in train.items for each in example.request.questions.items())
    choices = {name for name, question in asked if question.type == "choice"}
    if settings.shuffle_options is None:
        return choices & varying_questions(train.items)
    return choices if settings.shuffle_options else set()


@dataclass(frozen=True)
class Dataset:
    """Lines are encoded when they are used, since their tokens would take far more memory than their text."""

    items: Sequence[Any]
    encoder: Encoder
    seed: int

    @classmethod
    def of(cls, file: DataFile, encoder: Encoder, seed: int, max_length: int, *, leave_out: bool) -> Self:
        """A line that is too long is refused, or else left out. None is ever cut."""
        whole = cls(file.items, encoder, seed)

        def longest(line: int, index: int) -> int:
            return max(map(len, whole.encode(index).sequences))

        lengths = parse_lines(file.path, [(item.line, index) for index, item in enumerate(file.items)], longest)
        if over := [item.line for item, length in zip(file.items, lengths, strict=True) if length > max_length]:
            problem = (
                f"{file.path}: {len(over)} of {len(lengths)} lines are over --max-length, {max_length} tokens "
                f"(the first is line {over[0]}; the longest has {max(lengths)})"
            )
            if len(over) == len(lengths):
                raise ConfigError(problem)
            if not leave_out:
                raise ConfigError(f"{problem}; raise it, or pass --max-length {max_length} to leave them out")
            logger.warning("%s; they are left out", problem)
        kept = [item for item, length in zip(file.items, lengths, strict=True) if length <= max_length]
        return cls(kept, encoder, seed)

    def __len__(self) -> int:
        return len(self.items)

    def encode(self, index: int, epoch: int = 0) -> Encoded:
        return self.encoder(self.items[index], np.random.default_rng((self.seed, epoch, index, 1)))
