"""Runs chat templates in child processes, with limits on time and memory.

Jinja's sandbox keeps a template from Python's objects, but `9 ** 9 ** 9` would still hold the GIL for ever.
"""

import marshal
import threading
from typing import Any, cast
from weakref import WeakValueDictionary

from stoker.errors import ModelError
from stoker.system.children import LimitError, limited
from stoker.system.supervisor import Answer, Service

_SECONDS, _SECONDS_A_BYTE = 2.0, 1e-6  # of processor time
_PATIENCE = 15  # times as long on the clock, since the machine may be busy
_MEMORY, _TEXT, _BYTES_A_BYTE = 2**30, 2**24, 64
_AT_ONCE = 2  # for each template, so that a slow one holds up only its own model
_turns: WeakValueDictionary[str, threading.Semaphore] = WeakValueDictionary()


class Overrun(ModelError):
    """A template was stopped."""


def render(source: str, variables: dict[str, Any] | None = None) -> tuple[bool, str]:
    """As `run_template` does. Raises Overrun for the template's fault, and ChildError for its process's."""
    try:
        message = marshal.dumps((source, variables))
    except ValueError:  # Only a caller in Python can give objects of its own, and they cannot travel.
        from stoker.chat.sandbox import run_template

        return run_template(source, variables)
    seconds = _seconds(len(message))
    try:
        with _turns.setdefault(source, threading.Semaphore(_AT_ONCE)):
            return cast(tuple[bool, str], marshal.loads(_service.ask(message, _PATIENCE * seconds)))
    except LimitError:
        raise Overrun(f"the chat template was stopped after {seconds:.0f} s") from None


def _seconds(size: int) -> float:
    return _SECONDS + _SECONDS_A_BYTE * size


def _prepare() -> Answer:
    from stoker.chat.sandbox import run_template

    def answer(message: bytearray) -> bytes:
        allowance = _BYTES_A_BYTE * len(message)
        with limited(_seconds(len(message)), _MEMORY + allowance):
            ok, text = run_template(*marshal.loads(message))
        return marshal.dumps((ok, text) if len(text) <= _TEXT + allowance else (False, "it writes too much text"))

    return answer


_service = Service("the chat template's process", _prepare)
