"""Loading a model in a supervised child process. This process imports no torch."""

from dataclasses import fields
from functools import partial
from typing import Any

from stoker.config import Config
from stoker.engine.engine import Engine
from stoker.engine.process import ProcessEngine
from stoker.llm import loading
from stoker.planning.hardware import Hardware
from stoker.system.progress import Progress, no_progress


def load_in_child(config: Config, hardware: Hardware, progress: Progress = no_progress) -> "loading.LoadedModel":
    engine = ProcessEngine(partial(_load, config, hardware), progress)
    return loading.LoadedModel(engine=engine, **engine.extras)


def _load(config: Config, hardware: Hardware, progress: Progress) -> tuple[Engine, dict[str, Any]]:
    loaded = loading.load_in_process(config, hardware, progress)
    assert isinstance(loaded.engine, Engine)
    return loaded.engine, {each.name: getattr(loaded, each.name) for each in fields(loaded) if each.name != "engine"}
