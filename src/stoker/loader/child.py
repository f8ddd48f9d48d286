"""Loading a model in a supervised child process. This process imports no torch."""

from dataclasses import fields
from functools import partial
from typing import Any

from stoker.config import Config
from stoker.engine.engine import Engine
from stoker.engine.process import ProcessEngine
from stoker.loader import model
from stoker.placement.hardware import Hardware
from stoker.progress import Progress, no_progress


def load_in_child(config: Config, hardware: Hardware, progress: Progress = no_progress) -> "model.LoadedModel":
    engine = ProcessEngine(partial(_load, config, hardware), progress)
    return model.LoadedModel(engine=engine, **engine.extras)


def _load(config: Config, hardware: Hardware, progress: Progress) -> tuple[Engine, dict[str, Any]]:
    loaded = model.load_in_process(config, hardware, progress)
    assert isinstance(loaded.engine, Engine)
    return loaded.engine, {each.name: getattr(loaded, each.name) for each in fields(loaded) if each.name != "engine"}
