"""The files of a run, read and checked before any model is touched."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from pathlib import Path
from textwrap import shorten
from typing import Any, Self

import numpy as np

from stoker.decisions.labelled import Example, fixed_questions, overlap, plain_state, read_example
from stoker.decisions.labelled_table import Columns, read_examples
from stoker.errors import ConfigError
from stoker.system.progress import Progress, no_progress, tracked
from stoker.system.textfile import Json, json_lines, parse_lines
from stoker.tune.chats import Chat, chat_overlap, read_chat
from stoker.tune.decisions import varying_questions
from stoker.tune.settings import TuneSettings
from stoker.tune.terms import Encoded

logger = logging.getLogger("stoker")

_DEV_SHARE, _MOST_HELD_OUT = 0.1, 1000

Encoder = Callable[[Any, np.random.Generator], Encoded]


@dataclass(frozen=True)
class DataFile:
    """`items` are all chats, or all labelled examples."""

    path: Path
    items: Sequence[Any]
    digest: str

    @classmethod
    def read(
        cls,
        path: Path,
        objective: str,
        columns: Columns | None = None,
        known: Callable[[], Json] = dict,
        progress: Progress = no_progress,
    ) -> Self:
        """`known` gives the questions that a table's labels may answer."""
        digest, chats = hashlib.sha256(), None if objective == "auto" else objective == "chat"
        if not chats and columns and columns.apply_to(path):
            for each in (examples := read_examples(path, columns, known, progress)):
                digest.update(ascii(each.record).encode())
            return cls(path, examples, digest.hexdigest())

        def parse(line: int, record: dict[str, Any]) -> object:
            nonlocal chats
            chats = "messages" in record if chats is None else chats
            digest.update(ascii(record).encode())
            return (read_chat if chats else read_example)(line, record)

        return cls(path, json_lines(path, parse, progress), digest.hexdigest())

    @property
    def has_chats(self) -> bool:
        return isinstance(self.items[0], Chat)

    def part(self, items: Sequence[Any]) -> Self:
        digest = hashlib.sha256(ascii((self.digest, [each.line for each in items])).encode())
        return replace(self, items=items, digest=digest.hexdigest())


def read_files(
    paths: Mapping[str, Path], settings: TuneSettings, columns: Columns, progress: Progress
) -> dict[str, DataFile]:
    """`train`, and any others, which must be apart from it. A table among those is asked `train`'s questions."""
    columns.require_table(*paths.values())
    train = DataFile.read(paths["train"], settings.objective, columns, progress=progress)
    objective, known = "chat" if train.has_chats else "label", partial(fixed_questions, train.items)
    files = {
        name: train if name == "train" else DataFile.read(path, objective, columns, known, progress)
        for name, path in paths.items()
    }
    check_apart(files.values(), settings)
    return files


def hold_out(file: DataFile, settings: TuneSettings) -> tuple[DataFile, DataFile | None]:
    """Training and dev data, with labels in like shares. Copies stay together, and no label leaves training."""
    share = min(_DEV_SHARE, _MOST_HELD_OUT / len(file.items)) if settings.dev_share is None else settings.dev_share
    if file.has_chats:
        return file, None
    copies, strata = defaultdict(list), defaultdict(list)
    for each in file.items:
        copies[plain_state(each)].append(each)
    for group in copies.values():
        strata[_labels(group[0])[0]].append(group)
    left = Counter(label for each in file.items for label in _labels(each))
    random, owed, held = np.random.default_rng(settings.seed), 0.5, set[int]()
    # What rounding leaves over passes to the next label, so that many rare ones give their share together.
    for groups in (strata[label] for label in sorted(strata)):
        for group in (groups[index] for index in random.permutation(len(groups))):
            labels = Counter(label for each in group for label in _labels(each))
            if any(left[label] <= count for label, count in labels.items()):
                continue
            if (owed := owed + share * len(group)) >= len(group):
                owed -= len(group)
                left.subtract(labels)
                held.update(each.line for each in group)
    if not held:
        return file, None
    logger.info("Holding out %d of the %d lines, to choose and calibrate on; see --dev", len(held), len(file.items))
    kept = [each for each in file.items if each.line not in held]
    return file.part(kept), file.part([each for each in file.items if each.line in held])


def _labels(example: Example) -> list[tuple[str, str]]:
    return [(id, example.request.questions[id].keys[gold.label]) for id, gold in example.golds.items()]


def check_apart(files: Iterable[DataFile], settings: TuneSettings) -> None:
    """Each of `files` is held out from those before it."""
    for seen, other in combinations(files, 2):
        if lines := (chat_overlap if seen.has_chats else overlap)(seen.items, other.items):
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
    if train.has_chats:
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
    def of(
        cls, file: DataFile, encoder: Encoder, seed: int, max_length: int, progress: Progress, *, leave_out: bool
    ) -> Self:
        """A line that is too long is refused, or else left out. None is ever cut."""
        whole = cls(file.items, encoder, seed)

        def longest(line: int, index: int) -> int:
            return max(map(len, whole.encode(index).sequences))

        lines = [(item.line, index) for index, item in enumerate(file.items)]
        lengths = parse_lines(file.path, tracked(lines, "Checking", len(lines), progress), longest)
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
