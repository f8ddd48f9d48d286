"""The engine's narrow interface: submit, abort, events. It runs on a thread of its own."""

import atexit
import logging
import math
import random
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any

from stoker.backends.runner import Runner
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.engine.cache.blocks import CacheLimit
from stoker.engine.core import Core
from stoker.engine.interface import Stats
from stoker.engine.request import Event, Failed, Request
from stoker.engine.task import Task
from stoker.engine.validation import Checker, Limits
from stoker.errors import EngineError

log = logging.getLogger("stoker")
_LOOK_SECONDS = 1.0
_DISK_SECONDS = 0.005
_LONGEST_STEP_SECONDS = 900  # a step may compile kernels, or read a mixture from disk
_SUPPRESSED = -1e4  # finite, so that a grammar can still force such a token
_Message = Task | str | CacheLimit | threading.Event | None  # work, abort, limit, flush, end


class Engine:
    """Every method may be called from any thread."""

    def __init__(
        self,
        core: Core,
        tokenizer: Tokenizer,
        defaults: Mapping[str, Any],
        limits: Limits,
        seed: int | None = None,
        shortage: Callable[[], int] | None = None,
    ) -> None:
        """`shortage` says how many bytes the machine lacks, where the cache takes memory only as it fills."""
        self._shortage, self._next_look, self._step_began = shortage, 0.0, math.inf
        self.max_model_len, self.vocab_size = limits.max_model_len, limits.vocab_size
        self.uses_marks = core.scheduler.cache.budget.snapshots > 0
        self.checker = Checker(limits, tokenizer)
        self._tokenizer, self.defaults = tokenizer, defaults
        self._bias = {token: _SUPPRESSED for token in tokenizer.suppressed_ids if 0 <= token < limits.vocab_size}
        self._seeds = None if seed is None else random.Random(seed)
        self._inbox: SimpleQueue[_Message] = SimpleQueue()
        self._core: Core | None = core
        self._last_stats = Stats()
        self._lock = threading.RLock()
        self._ended: str | None = None
        self._thread = threading.Thread(target=self._serve, args=(core,), name="stoker-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # the interpreter must not end under a running kernel

    @property
    def healthy(self) -> bool:
        return self._ended is None and not self.stuck

    @property
    def stuck(self) -> bool:
        """Whether a step has run for so long that it will never end."""
        return time.monotonic() - self._step_began > _LONGEST_STEP_SECONDS

    @property
    def ended(self) -> str | None:
        """Why it stopped, if it has."""
        return self._ended

    @property
    def runner(self) -> Runner | None:
        """For profiling, until it is closed."""
        return self._core.runner if self._core else None

    def check(self, request: Request) -> None:
        """It compiles the request's grammar, which can take a second."""
        self.checker(request)

    def submit(self, request: Request, sink: Callable[[Event], None]) -> None:
        """`sink` is called on the engine's thread, and must not block."""
        rules = self.checker(request)
        task = Task(request, sink, self.defaults, self._tokenizer, self.max_model_len, rules)
        task.bias = self._bias | task.bias
        with self._lock:
            if self._ended:
                raise EngineError(self._ended)
            if self._seeds and request.params.seed is None:
                task.seed = self._seeds.getrandbits(64)
            self._inbox.put(task)

    def abort(self, request_id: str) -> None:
        self._inbox.put(request_id)

    def stats(self) -> Stats:
        core = self._core
        return core.stats() if core else self._last_stats

    def limit_cache(self, limit: CacheLimit) -> None:
        self._inbox.put(limit)

    def flush_cache(self) -> None:
        """Forgets every idle prefix. It waits for the step in progress."""
        done = threading.Event()
        with self._lock:
            if self._ended:
                raise EngineError(self._ended)
            self._inbox.put(done)
        if threading.current_thread() is not self._thread:
            done.wait()

    def close(self) -> None:
        atexit.unregister(self.close)
        self._end("the engine was closed")
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _end(self, reason: str) -> None:
        with self._lock:
            self._ended = self._ended or reason
            self._inbox.put(None)

    def _serve(self, core: Core) -> None:
        sound = False
        try:
            while self._receive(core):
                self._step_began = time.monotonic()
                core.step()
                self._step_began = math.inf
            sound = True
        except EngineError as error:
            log.error("The engine stopped: %s", error)
            self._end(f"the engine stopped: {error}")
        except BaseException as error:
            log.exception("the engine stopped")
            self._end(f"the engine stopped: {error!r}")
        # A closed engine must not keep the weights alive.
        self._last_stats, self._core = replace(core.stats(), running=0, waiting=0), None
        unread = [self._inbox.get() for _ in range(self._inbox.qsize())]
        for task in (*core.tasks.values(), *unread):
            if isinstance(task, Task):
                with suppress(Exception):
                    task.sink(Failed(str(self._ended)))
            elif isinstance(task, threading.Event):
                task.set()
        with suppress(EngineError):
            core.close(sound=sound)

    def _receive(self, core: Core) -> bool:
        """Takes in every message, and waits for one while there is nothing to run."""
        self._yield_memory(core)
        while not core.busy or not self._inbox.empty():
            try:
                message = self._inbox.get(timeout=self._use_idle_time(core) if self._inbox.empty() else None)
            except Empty:
                self._yield_memory(core)
                continue
            if message is None:
                return False
            if isinstance(message, Task):
                core.add(message)
            elif isinstance(message, str):
                core.abort(message)
            elif isinstance(message, CacheLimit):
                core.scheduler.limit(message)
            else:
                try:
                    core.flush_cache()
                finally:
                    message.set()
        return True

    def _use_idle_time(self, core: Core) -> float | None:
        """Returns how long it may then wait for a message."""
        cache = core.scheduler.cache
        if cache.disk and cache.disk.unsaved:
            return 0 if cache.disk.save_one() else _DISK_SECONDS
        return _LOOK_SECONDS if self._shortage and cache.idle_bytes else None

    def _yield_memory(self, core: Core) -> None:
        """Idle prefixes may fill what was free at the start, so they give way when other programs want it."""
        if self._shortage and (now := time.monotonic()) >= self._next_look:
            self._next_look, cache = now + _LOOK_SECONDS / 2, core.scheduler.cache
            if cache.idle_bytes and (lacking := self._shortage()) > 0:
                cache.flush(cache.idle_bytes - lacking)
                if core.speculator:
                    core.speculator.flush_cache()
