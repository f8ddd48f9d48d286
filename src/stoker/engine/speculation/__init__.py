"""Guessing several tokens, and checking them in one step."""

from stoker.engine.speculation.speculator import Speculator

__all__ = ["Speculator"]
