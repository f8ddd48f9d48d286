"""What the tests of ProcessEngine load in the child. It imports no torch, so a child starts quickly."""

import ctypes
import logging
import os
import time

from stoker.engine import engine
from stoker.engine.cache.blocks import CacheBudget
from stoker.engine.engine import Engine
from stoker.engine.validation import Limits
from stoker.errors import EngineError, ModelError
from stoker.graph.cache import CacheLayout
from stoker.graph.program import Reach
from tests.engine.fake import VOCAB, Letters, new_core

# An adapter's index tells the runner what to do.
SEGFAULT, POISON, HANG = range(3)


def new_engine():
    core = new_core(CacheLayout(4, (Reach(),), (16,)), CacheBudget(1 << 16, 1 << 12))
    step = core.runner.step

    def faulty(batch):
        faults = {chunk.adapter for chunk in batch.chunks}
        if SEGFAULT in faults:
            ctypes.string_at(0)
        if POISON in faults:
            raise EngineError("an illegal address")
        if HANG in faults:
            logging.getLogger("stoker").warning("hanging")
            time.sleep(3600)
        return step(batch)

    core.runner.step = faulty
    return Engine(core, Letters(), {}, Limits(10_000, VOCAB, 3, adapters=3))


def load(progress):
    logging.getLogger("stoker").info("Loaded %d%%", 100)
    with progress("Loading", 5) as advance:
        advance(2)
        advance(3)
    return new_engine(), os.getpid()


def load_unless(path, progress):
    if path.exists():
        raise ModelError("the file is truncated")
    return load(progress)


def load_impatiently(progress):
    engine._LONGEST_STEP_SECONDS = 0.1
    return load(progress)


def load_wrongly(progress):
    return {}["engine"]


def load_for_ever(progress):
    print(os.getpid(), flush=True)
    time.sleep(3600)
