"""From settings to a running engine."""

from stoker.loader.model import LoadedModel, load_model, new_core
from stoker.loader.opening import open_program
from stoker.loader.runners import load_runner

__all__ = ["LoadedModel", "load_model", "load_runner", "new_core", "open_program"]
