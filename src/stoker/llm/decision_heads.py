"""How each of a model's names answers typed questions: what its folder holds for that, or what the settings give."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import tokenizers

from stoker.checkpoint import selection
from stoker.checkpoint.adapter import Adapter
from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.decision_settings import DecisionSettings, parse_decision_settings, read_decision_settings
from stoker.checkpoint.declared_decisions import DeclaredDecisions
from stoker.checkpoint.files import File, model_error
from stoker.checkpoint.pointer_head import PointerHead, read_pointer_head
from stoker.checkpoint.question_heads import QuestionHead, parse_question_heads
from stoker.checkpoint.tokenizer import Tokenizer, library_errors
from stoker.config import Config
from stoker.errors import ConfigError
from stoker.graph.program import Program
from stoker.llm.heads import read_heads
from stoker.models import state_scale
from stoker.system.textfile import Json


@dataclass(frozen=True)
class DecisionHead:
    """Without a `head` or `question_heads`, the logits of labels are read.

    `tokenizer` is the one that was saved beside the head.
    """

    settings: DecisionSettings = field(default_factory=DecisionSettings)
    head: PointerHead | None = None
    tokenizer: Tokenizer | None = None
    declared: DeclaredDecisions | None = None
    question_heads: Mapping[str, QuestionHead] = field(default_factory=dict)

    @property
    def questions(self) -> Json:
        """The fixed ones that it was tuned on."""
        return {id: each.question for id, each in self.question_heads.items()} or self.settings.questions or {}


def read_decision_heads(
    config: Config, checkpoint: Checkpoint, program: Program, adapters: Mapping[str, Adapter]
) -> dict[str, DecisionHead]:
    """An adapter takes nothing from its base's folder, since a calibration suits only the weights it was fitted on."""
    folders = {config.name: checkpoint.path} | {name: each.folder for name, each in adapters.items()}
    heads = {}
    for name, folder in folders.items():
        own = partial(_own_settings, folder, None if name in adapters else checkpoint.decisions)
        settings = _given_settings(config.decisions, own) if config.decisions and name == config.name else own()
        declared = None if name in adapters else checkpoint.declared_decisions
        learnt = {} if name in adapters else read_question_heads(checkpoint, program)
        heads[name] = DecisionHead(settings or DecisionSettings(), declared=declared, question_heads=learnt)
        if head := (declared and declared.head) or read_pointer_head(folder):
            fitted = _fitted(head, folder, checkpoint, program)
            heads[name] = replace(heads[name], head=fitted, tokenizer=saved_tokenizer(folder))
    return heads


def question_heads_text(checkpoint: Checkpoint) -> str | None:
    path = checkpoint.path / selection.QUESTION_HEADS
    return File(path).text() if os.path.lexists(path) else checkpoint.question_heads


def read_question_heads(checkpoint: Checkpoint, program: Program) -> dict[str, QuestionHead]:
    if (text := question_heads_text(checkpoint)) is None:
        return {}
    if isinstance(embedder := read_heads(checkpoint, program).embedder, str):
        raise model_error(checkpoint.name, f"has question heads, but cannot embed text: {embedder}")
    return parse_question_heads(text, checkpoint.path, embedder.size)


def _own_settings(folder: Path, carried: str | None) -> DecisionSettings | None:
    if carried:
        return parse_decision_settings(carried, folder)
    return read_decision_settings(path) if os.path.lexists(path := folder / selection.DECISION_SETTINGS) else None


def _given_settings(path: str, own: Callable[[], DecisionSettings | None]) -> DecisionSettings:
    given = read_decision_settings(Path(path))
    with suppress(ConfigError):  # it may be given because the model's own cannot be read
        if (replaced := own()) and replaced.layout != given.layout:
            logging.getLogger("stoker").warning(
                "%s has the layout %s, but the model was tuned for %s", path, given.layout, replaced.layout
            )
    return given


def _fitted(head: PointerHead, folder: Path, checkpoint: Checkpoint, program: Program) -> PointerHead:
    if (width := head.query.shape[1]) != program.hidden.width:
        cause = f"was made for another model: it reads {width} values a token, and this one has {program.hidden.width}"
        raise model_error(folder / selection.POINTER_HEAD if folder.is_dir() else folder, cause)
    scale = state_scale(checkpoint)
    return replace(head, query=head.query * scale, key=head.key * scale)


def saved_tokenizer(folder: Path) -> Tokenizer | None:
    """Exactly as it was saved: kev's splits some scripts differently from its base's."""
    if not os.path.lexists(path := folder / "tokenizer.json"):
        return None
    with library_errors(path):
        return Tokenizer(tokenizers.Tokenizer.from_str(File(path).text()))
