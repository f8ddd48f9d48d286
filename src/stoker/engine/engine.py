"""The engine's narrow interface: submit, abort, events. It runs on a thread of its own."""

import atexit
import logging
import random
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

from stoker.backends.runner import Runner
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.engine.core import Core
from stoker.engine.interface import Stats
from stoker.engine.request import Event, Failed, Request
from stoker.engine.task import Task
from stoker.engine.validation import Checker, Limits
from stoker.errors import EngineError

log = logging.getLogger("stoker")


class Engine:
    """Every method may be called from any thread."""

    def __init__(
        self, core: Core, tokenizer: Tokenizer, defaults: Mapping[str, Any], limits: Limits, seed: int | None = None
    ) -> None:
        self.max_model_len, self.vocab_size = limits.max_model_len, limits.vocab_size
        self.uses_marks = core.scheduler.cache.budget.snapshots > 0
        self.checker = Checker(limits, tokenizer)
        self._tokenizer, self.defaults = tokenizer, defaults
        self._seeds = None if seed is None else random.Random(seed)
        self._inbox: SimpleQueue[Task | str | threading.Event | None] = SimpleQueue()  # work, abort, flush, end
        self._core: Core | None = core
        self._last_stats = Stats()
        self._lock = threading.RLock()
        self._ended: str | None = None
        self._thread = threading.Thread(target=self._serve, args=(core,), name="stoker-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # the interpreter must not end under a running kernel

    @property
    def healthy(self) -> bool:
        return self._ended is None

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
        try:
            while self._receive(core):
                core.step()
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

    def _receive(self, core: Core) -> bool:
        """Takes in every message, and waits for one while there is nothing to run."""
        while not core.busy or not self._inbox.empty():
            message = self._inbox.get()
            if message is None:
                return False
            if isinstance(message, Task):
                core.add(message)
            elif isinstance(message, str):
                core.abort(message)
            else:
                try:
                    core.flush_cache()
                finally:
                    message.set()
        return True
