"""trained_on.json: digests of what a tuned model has learnt from, so that it is not judged on that."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

from stoker.checkpoint.files import model_error, read_optional_json
from stoker.config import Config
from stoker.decisions.labelled import Example, plain_state
from stoker.errors import ConfigError
from stoker.system.textfile import write_text

TRAINED_ON, _VERSION = "trained_on.json", 1
logger = logging.getLogger("stoker")


def write_trained_on(folder: Path, examples: Sequence[Example]) -> None:
    digests = sorted({digest for each in examples for digest in _digests(each)})
    write_text(folder / TRAINED_ON, json.dumps({"version": _VERSION, "digests": digests}))


def unseen(config: Config, examples: Sequence[Example]) -> list[Example]:
    """Those that the model's folder and its adapters' do not say were learnt from."""
    seen: set[str] = set()
    for folder in filter(Path.is_dir, (Path(each).expanduser() for each in (config.model, *config.adapters.values()))):
        record = read_optional_json(folder / TRAINED_ON)
        if record and (record.get("version") != _VERSION or not isinstance(record.get("digests"), list)):
            raise model_error(folder / TRAINED_ON, f"is not of version {_VERSION}; upgrade stoker, or remove it")
        seen.update(map(str, record.get("digests", ())))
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
