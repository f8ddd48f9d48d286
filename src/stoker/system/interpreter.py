"""Settings of Python itself that shorten start-up, or keep threads from waiting."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, TypeVar

T = TypeVar("T")
_SWITCH_SECONDS = 0.0001


@contextmanager
def starting_up() -> Iterator[None]:
    """Pauses the cycle collector, which took half the time of opening 124,000 tensors, and passes the GIL sooner.

    A thread that repacks weights needs the GIL between short native calls, and would wait 5 ms for it each time while
    the tokenizer is being built.
    """
    if not gc.isenabled():  # nested, or on two threads at once
        yield
        return
    interval = sys.getswitchinterval()
    gc.disable()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        gc.enable()


class lazy(cached_property[T]):
    """`cached_property` as from Python 3.12. Before that, one slow instance holds up every other of its class."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        super().__init__(compute)
        self.lock = nullcontext()
