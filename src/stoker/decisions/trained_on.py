"""trained_on.json: digests of what a tuned model has learnt from, so that it is not judged on that."""

import hashlib
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.files import File, model_error
from stoker.checkpoint.open import open_adapter, open_model_or_adapter
from stoker.checkpoint.selection import TRAINED_ON
from stoker.config import Config
from stoker.decisions.labelled import Example, plain_state
from stoker.errors import ConfigError
from stoker.system.textfile import write_text

logger = logging.getLogger("stoker")


class _Record(msgspec.Struct):
    version: Literal[1]
    digests: list[str]


def write_trained_on(folder: Path, examples: Sequence[Example], inherited: Iterable[str] = ()) -> None:
    """`inherited` is what the weights had `learnt` before."""
    if digests := sorted({*inherited, *(digest for each in examples for digest in _digests(each))}):
        write_text(folder / TRAINED_ON, msgspec.json.encode(_Record(1, digests)).decode())


def trained_on_text(source: Path, carried: str | None = None) -> str | None:
    """Of a folder, or else what a GGUF file has `carried`."""
    return File(path).text() if os.path.lexists(path := source / TRAINED_ON) else carried


def learnt(checkpoint: Checkpoint, adapters: Iterable[Path] = ()) -> set[str]:
    """The digests that a model and the folders of its adapters record."""
    digests: set[str] = set()
    for source, carried in ((checkpoint.path, checkpoint.trained_on), *((each, None) for each in adapters)):
        if text := trained_on_text(source, carried):
            try:
                record = msgspec.json.decode(text, type=_Record)
            except msgspec.DecodeError:
                raise model_error(source, f"its {TRAINED_ON} is damaged or too new; upgrade stoker") from None
            digests.update(record.digests)
    return digests


def unseen(config: Config, examples: Sequence[Example]) -> list[Example]:
    """Those that neither the model nor its adapters have learnt from. They are downloaded if need be."""
    token, offline = config.hf_token, config.offline
    checkpoint, own = open_model_or_adapter(config.model, revision=config.revision, token=token, offline=offline)
    adapters = own, *(open_adapter(each, token=token, offline=offline) for each in config.adapters.values())
    seen = learnt(checkpoint, (each.folder for each in adapters if each))
    return [each for each in examples if not seen or seen.isdisjoint(_digests(each))]


def held_out(config: Config, path: Path, examples: Sequence[Example]) -> list[Example]:
    """`unseen`, with a line that counts the others."""
    if not (kept := unseen(config, examples)):
        raise ConfigError(f"the model was tuned on every line of {path}; give lines that it has not seen")
    if len(kept) < len(examples):
        message = "The model was tuned on %d of the %d lines of %s, so they are left out"
        logger.info(message, len(examples) - len(kept), len(examples), path)
    return kept


def _digests(example: Example) -> list[str]:
    state = plain_state(example)
    return [hashlib.sha256(ascii((id, state)).encode()).hexdigest()[:12] for id in example.golds]
