"""From settings to a running engine."""

from stoker.loader.model import LoadedModel, load_model, new_core, open_program
from stoker.loader.native import load_runner

__all__ = ["LoadedModel", "load_model", "load_runner", "new_core", "open_program"]
