"""What an engine's process and its parent say to each other. It is pickled, over a socket that only they hold."""

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

from stoker.engine.engine import Engine
from stoker.engine.interface import Stats
from stoker.engine.request import Event, Request
from stoker.errors import StokerError
from stoker.system.progress import Progress

Load = Callable[[Progress], tuple[Engine, Any]]
"""Runs in the child, and gives the engine and whatever else the parent needs. It and that must be picklable."""


class Submit(NamedTuple):
    ticket: int
    request: Request


class Call(NamedTuple):
    """Of any method of the engine. Without a ticket it must be quick, and it gets no answer."""

    ticket: int | None
    method: str
    arguments: tuple[Any, ...] = ()


class Logged(NamedTuple):
    level: int
    text: str


class ProgressStarted(NamedTuple):
    name: str
    total: int


class Advanced(NamedTuple):
    amount: int | None  # None ends the stage


class Ready(NamedTuple):
    attributes: dict[str, Any]
    check: Callable[[Request], object]
    extras: Any


class Answer(NamedTuple):
    ticket: int
    result: Any
    error: StokerError | None = None


Note = Logged | ProgressStarted | Advanced | Ready | Answer
FlatEvent = tuple[int, Callable[..., Event], tuple[Any, ...]]


class Report(NamedTuple):
    """All that has happened since the last, which is usually one step. With `ended`, it is the last."""

    events: list[FlatEvent]
    notes: list[Note]
    stats: Stats | None
    ended: StokerError | None


def flatten(ticket: int, event: Event) -> FlatEvent:
    """Pickle would run Python code for each frozen dataclass, and runs none for a tuple."""
    kind: type = type(event)
    return ticket, kind, _values(kind)(event)


@cache
def _values(kind: type) -> Callable[[Event], tuple[Any, ...]]:
    names = [field.name for field in fields(kind)]
    get = attrgetter(*names)
    return get if len(names) > 1 else lambda event: (get(event),)
