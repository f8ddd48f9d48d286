"""A model loaded in this process, as a decider."""

import sys

from stoker.checkpoint.decision_settings import DecisionSettings
from stoker.config import Config
from stoker.decisions.deliberation import Deliberation, decide
from stoker.decisions.evaluation.card import Card
from stoker.decisions.questions import read_request
from stoker.errors import ConfigError
from stoker.llm.bundle import open_bundle
from stoker.llm.loading import load_model
from stoker.system.textfile import Json


def local_card(config: Config, name: str | None) -> Card:
    name = _answering(config, name)
    head = open_bundle(config, quiet=True).decision_heads[name]
    return Card(head.questions, head.settings.target is not None)


def _answering(config: Config, name: str | None) -> str:
    """With one `--lora` and no `name`, that adapter answers."""
    names = [config.name, *config.adapters]
    name = name or (names[-1] if len(names) <= 2 else None)
    if name is None or name not in names:
        raise ConfigError(f"--model-name must be one of {', '.join(names)}")
    if config.decisions and name != config.name:
        raise ConfigError(f"--decisions does not apply to the --lora {name}; give the adapter as MODEL instead")
    return name


class LocalDecider:
    def __init__(self, config: Config, name: str | None = None) -> None:
        name = _answering(config, name)
        self._model = load_model(config, progress=sys.stderr.isatty()).named(name)

    @property
    def settings(self) -> DecisionSettings:
        return self._model.decisions.settings

    def check(self, body: Json) -> None:
        Deliberation(self._model, read_request(body))

    def decide(self, body: Json) -> Json:
        return decide(self._model, read_request(body))

    def close(self) -> None:
        self._model.close()
