"""Keeping Python's cycle collector out of start-up."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Start-up makes many objects and few cycles. Collections took half the time of opening 124,000 tensors."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()
