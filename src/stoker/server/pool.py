"""The server's models: loaded on demand, and unloaded when they have been idle too long or their memory is needed."""

import asyncio
import gc
import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Literal, Self

from stoker.checkpoint.library import Listed, choose
from stoker.checkpoint.open import Pins
from stoker.config import Config, ServerConfig
from stoker.config.schema import human
from stoker.config.sources import closest
from stoker.engine.interface import Stats
from stoker.errors import ConfigError, EngineError, RequestError, StokerError
from stoker.llm.bundle import open_bundle
from stoker.llm.disk_cache import prepare_folder
from stoker.llm.loading import load_model
from stoker.llm.model import Model
from stoker.planning.devices import find_hardware
from stoker.planning.hardware import Hardware
from stoker.planning.sharing import Share, budget_of, share_out
from stoker.server.budget import Holder, cache_limits, overdraft
from stoker.server.facts import Facts, facts_of, remembered_facts
from stoker.server.http.bodies import unknown_model
from stoker.server.http.errors import HttpError
from stoker.system.interpreter import lazy
from stoker.system.memory import return_free_heap
from stoker.system.resources import available_memory

State = Literal["unloaded", "waiting", "loading", "loaded", "draining", "failed"]
_LEVELS = ("running", "waiting", "cache_used_bytes", "cache_idle_bytes", "cache_total_bytes")  # the rest only grow
_KEEPING_SECONDS = 0.02
logger = logging.getLogger("stoker")


@dataclass(eq=False)
class Entry:
    """Only the pool changes it. Each request has a future among `waiters`, and then among `users`."""

    config: Config
    model: Model | None = None
    share: Share | None = None
    hardware: Hardware | None = None  # as at the start, where other models give back the RAM that they have taken since
    pins: Pins = field(default_factory=dict)  # so that every load gets the commits of the first
    stamp: object = None  # of its files, at the last load
    context: int = 0
    listed: Listed | None = None  # if it is one of the library
    misfit: str | None = None  # why the budget cannot hold it
    keep_alive: float = -1  # seconds of idleness; for ever if negative
    asked_keep_alive: float | None = None  # by a request, in its place until it is unloaded
    last_used: float = 0.0  # Unix time
    failure: str | None = None  # of the last load
    loads: int = 0
    earlier: Stats = field(default_factory=Stats)  # the counters of engines that were unloaded
    loading: bool = False
    draining: bool = False
    paused: bool = False  # its sequences wait until another model's leave room
    waiters: set[asyncio.Future[Model]] = field(default_factory=set)
    users: dict[asyncio.Future[Model], float] = field(default_factory=dict)  # with their times, oldest first

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def names(self) -> list[str]:
        """Its own, then its adapters'."""
        return self.model.names if self.model else [self.name, *self.config.adapters]

    @property
    def state(self) -> State:
        if self.model:
            return "draining" if self.draining else "loaded"
        if self.loading or self.waiters:
            return "loading" if self.loading else "waiting"
        return "failed" if self.failure else "unloaded"

    @property
    def expires(self) -> float:
        """When it is unloaded if no request comes, in Unix time."""
        seconds = self.keep_alive if self.asked_keep_alive is None else self.asked_keep_alive
        return math.inf if seconds < 0 else (time.time() if self.users else self.last_used) + seconds

    @property
    def reserved(self) -> int:
        return self.share.total if self.share else 0

    @property
    def holding(self) -> Holder:
        """What it holds now or, if it is not loaded, what it would hold at first."""
        elastic = self.share.elastic if self.share else 0
        stats = self.model.engine.stats() if self.model and elastic else Stats()
        since = next(iter(self.users.values()), time.time() if self.loading else None)
        running, idle = stats.cache_used_bytes - stats.cache_idle_bytes, stats.cache_idle_bytes
        return Holder(self.reserved - elastic, running, idle, since, self.last_used, self.paused)

    @property
    def shortfall(self) -> int:
        """The RAM that it lacks now, whatever the budget says, since other programs may have grown after the start."""
        return (
            max(0, self.holding.fixed - available_memory())
            if self.hardware and self.share and self.share.elastic
            else 0
        )

    @lazy
    def facts(self) -> Facts:
        """May read files, so not for the event loop. They were downloaded at the start."""
        model, bundle = self.model, open_bundle(replace(self.config, offline=True), self.pins, quiet=True)
        return remembered_facts(bundle) if self.listed else facts_of(bundle, model.tokenizer if model else None)

    @property
    def reads_images(self) -> bool:
        return self.model.vision is not None if self.model else self.facts.reads_images

    def load(self, *, progress: bool = False, machine: Hardware | None = None) -> Model:
        """Blocks. The caller passes the result to `adopt`. A `machine` that has just been looked at saves a look."""
        if self.misfit:
            raise ConfigError(self.misfit)
        if lacking := self.shortfall:
            raise ConfigError(f"it needs {human(lacking)} more memory than is free now")
        allowance, hardware = self.share.allowance if self.share else None, self.hardware or machine
        model = load_model(self.config, progress=progress, allowance=allowance, hardware=hardware, pins=self.pins)
        before, self.stamp = self.stamp, model.identity.stamp if model.identity else None
        if before and before != self.stamp:
            logger.warning("The files of %s have changed, so it no longer answers as it did.", self.name)
            vars(self).pop("facts", None)
        return model

    def ask_to_stay(self, seconds: float | None) -> None:
        """As a request does. It has no say if the settings keep the model for ever."""
        if seconds is not None and (getattr(self.config, "keep_alive", None) or 0) >= 0:
            self.asked_keep_alive = seconds

    def allot(self, share: Share, machine: Hardware) -> None:
        self.share, self.hardware = share, None if machine.gpus else machine
        self.context = self.context if self.model else share.context

    def adopt(self, model: Model) -> None:
        self.model, self.context, self.failure = model, model.engine.max_model_len, None
        self.loads, self.last_used = self.loads + 1, time.time()

    def give_up(self) -> Model:
        """The caller closes it."""
        model, self.earlier, self.model = self.model, replace(self._stats(), **dict.fromkeys(_LEVELS, 0)), None
        assert model
        self.asked_keep_alive = self.asked_keep_alive if self.waiters else None
        return model

    def report(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "adapters": self.names[1:],
            "state": self.state,
            "loaded": self.model is not None,
            "failure": self.failure,
            "context": self.context,
            "generates": self.model.heads.generates if self.model else not self.share or self.share.generates,
            "reads_images": self.reads_images if self.model else None,
            "share_bytes": self.reserved or None,
            "expires": self.expires if self.model and self.expires < math.inf else None,
            "loads": self.loads,
            "awaiting_load": len(self.waiters),
            **asdict(self._stats()),
        }

    def _stats(self) -> Stats:
        now = asdict(self.model.engine.stats() if self.model else Stats())
        return Stats(**{name: value + getattr(self.earlier, name) for name, value in now.items()})


def return_memory() -> None:
    """Weights and caches are mapped, and go back to the system with the last reference, which may be in a cycle."""
    gc.collect()
    return_free_heap()


class Pool:
    """Any thread may read it. It changes only on the event loop, where loads and unloads take turns."""

    def __init__(self, entries: Sequence[Entry], aliases: Sequence[tuple[str, str]] = (), budget: int | None = None):
        self.entries, self.budget, self.created = entries, budget, int(time.time())
        self.machine: Hardware | None = None  # before any model was loaded
        self.is_library = not entries
        self._aliases = aliases
        self._retired: list[Entry] = []  # they answer to no name, but may still have requests
        self._expiries: dict[Entry, asyncio.Task[None]] = {}  # those that may still be called off
        self._tasks: set[asyncio.Task[None]] = set()
        self._crowded = False
        self._turn = asyncio.Lock()
        self._request_left = asyncio.Event()
        self._loads: dict[Entry, asyncio.Task[None]] = {}
        self._keeper: asyncio.Task[None] | None = None
        self._shedding: asyncio.Task[None] | None = None
        self._stopped = False

    @classmethod
    def open(cls, config: ServerConfig, *, progress: bool = False) -> Self:
        """Checks that every model that is named exists and fits, and loads the first."""
        entries = [
            Entry(each, keep_alive=-1 if each.keep_alive is None else each.keep_alive) for each in config.each_model()
        ]
        names = [name for entry in entries for name in entry.names]
        for pattern, name in config.aliases if entries else ():
            if not pattern or name not in names:
                raise ConfigError(f"alias {pattern}={name} must be PATTERN=NAME, with NAME among {', '.join(names)}")
        pool = cls(entries, config.aliases)
        if config.tensor_parallel_size == 1:
            pool.machine = find_hardware(config)
        if config.memory_budget or len(entries) != 1:
            pool.budget = _divide(entries, pool.machine, config.memory_budget)
        for first in entries[:1]:
            first.adopt(first.load(progress=progress, machine=pool.machine))
        # A model that generates says where its cache on disk is as it loads, which for the others comes much later.
        if not (entries and (model := entries[0].model) and model.heads.generates):
            later = [each.config for each in entries[1:]] if entries else [config]
            if most := max((each.disk_cache or 0 for each in later), default=0):
                logger.info("%-8s %s", "Disk", prepare_folder(most)[1])
        return pool

    def start(self) -> None:
        """Once the event loop runs."""
        for entry in self.entries:
            self._time_idleness(entry)

    def serve(self, entries: Sequence[Entry]) -> None:
        """These from now on. One that is left out finishes its requests, and is then unloaded."""
        left_out = [each for each in self.entries if each not in entries]
        self._retired = [each for each in (*self._retired, *left_out) if each.model or each in self._loads]
        self.entries = entries
        for entry in left_out:
            entry.keep_alive = entry.asked_keep_alive = 0
            self._time_idleness(entry)

    @property
    def _all(self) -> list[Entry]:
        return [*self.entries, *self._retired]

    @property
    def names(self) -> list[str]:
        return [name for entry in self.entries for name in entry.names]

    def described(self, *, loaded: bool = False) -> list[Entry]:
        """Those whose facts can be read, so that one broken model does not spoil a listing. Not for the event loop."""
        readable = []
        for entry in (each for each in self.entries if each.model or not loaded):
            try:
                _ = entry.facts
                readable.append(entry)
            except StokerError as error:
                logger.warning("%s is not listed: %s", entry.name, error)
        return readable

    def find(self, asked: str | None, *, aliases: bool = True) -> tuple[Entry, str]:
        """The entry that answers for a name or an alias, and the true name: its own or an adapter's."""
        entries = self.entries
        if not asked and self.is_library:
            raise RequestError("model is required, since this server has no first one; /v1/models lists them", "model")
        owners = {name: entry for entry in entries for name in entry.names}
        name = asked or entries[0].name
        # To Ollama's clients, a name with no tag and one with `:latest` are the same.
        spellings = name, name.removesuffix(":latest"), f"{name}:latest"
        name = next((each for each in spellings if each in owners), name)
        if name not in owners and (listed := choose(name, [each.listed for each in entries if each.listed])):
            name = listed.name
        if aliases and name not in owners:
            matches = (meant for pattern, meant in self._aliases for each in spellings if fnmatchcase(each, pattern))
            if meant := next(matches, None):
                return self.find(meant, aliases=False)
        if name not in owners and self.is_library:
            raise not_in_library(name, owners)
        if name not in owners:
            raise unknown_model(name, owners, "; see --alias" if aliases else "")
        return owners[name], name

    @contextmanager
    def using(self, entry: Entry) -> Iterator[asyncio.Future[Model]]:
        """The model, once it is loaded. It stays loaded until the block ends."""
        if self._stopped:
            raise EngineError("the server is stopping")
        ready: asyncio.Future[Model] = asyncio.get_running_loop().create_future()
        entry.waiters.add(ready)
        self._time_idleness(entry)
        if entry.state == "loaded":
            _admit(entry)
        elif entry not in self._loads:
            self._loads[entry] = asyncio.create_task(self._load(entry))
        if self.budget and not self._crowded:  # it stays so, since only the keeper lifts a cache's limit
            self._crowded = sum(each.reserved for each in self._all if each.model or each in self._loads) > self.budget
        if self.budget and self._crowded and not self._keeper:
            self._keeper = asyncio.create_task(self._keep_budget(self.budget))
        try:
            yield ready
        finally:
            entry.waiters.discard(ready)
            entry.users.pop(ready, None)
            for other in self._all:
                other.paused = False
            entry.last_used = time.time()
            self._request_left.set()
            self._time_idleness(entry)

    async def load(self, entry: Entry) -> None:
        with self.using(entry) as ready:
            await ready

    async def unload(self, entry: Entry) -> None:
        """Lets its requests finish first. One that comes meanwhile loads it again."""
        async with self._turn:
            entry.draining = True
            try:
                while entry.users:
                    await self._departure()
                await _unload(entry, "as asked")
            finally:
                entry.draining = False

    async def stop(self) -> None:
        """Fails every request, running or waiting."""
        self._stopped = True
        for entry in self._all:
            _refuse(entry, EngineError("the server is stopping"))
        await asyncio.to_thread(self.close)

    def close(self) -> None:
        for entry in self._all:
            if model := entry.model:
                model.close()

    def _time_idleness(self, entry: Entry) -> None:
        if timer := self._expiries.pop(entry, None):
            timer.cancel()
        if not (entry.users or entry.waiters) and (entry.model or entry.loading) and entry.expires < math.inf:
            self._expiries[entry] = timer = asyncio.create_task(self._expire(entry))
            self._tasks.add(timer)
            timer.add_done_callback(self._tasks.discard)

    async def _expire(self, entry: Entry) -> None:
        await asyncio.sleep(entry.expires - time.time())
        async with self._turn:
            del self._expiries[entry]
            await _unload(entry, "since it was idle")

    async def _load(self, entry: Entry) -> None:
        try:
            async with self._turn:
                if not entry.model and (entry.misfit or await self._make_room(entry)):
                    await _load_weights(entry)
                _admit(entry)
        except Exception as error:
            expected = isinstance(error, StokerError)
            entry.failure = f"{entry.name} could not be loaded: {error if expected else repr(error)}"
            logger.error("%s", entry.failure, exc_info=not expected)
            _refuse(entry, HttpError(500, entry.failure, "model", "model_load_failed"))
        finally:
            del self._loads[entry]

    async def _make_room(self, entry: Entry) -> bool:
        """Whether the model is still wanted. Those in its way take no new requests, or a busy one would never leave."""
        try:
            while entry.waiters and (leaving := self._in_the_way(entry)):
                for other in self._all:
                    other.draining = other in leaving
                if any(other.users for other in leaving):
                    await self._departure()
                else:
                    await _unload(leaving[0], f"to make room for {entry.name}")
        finally:
            for other in self._all:
                other.draining = False
        return bool(entry.waiters)

    def _in_the_way(self, entry: Entry) -> list[Entry]:
        """Idle models before busy ones, and the least recently used first."""
        loaded = sorted((each for each in self._all if each.model), key=lambda e: (bool(e.users), e.last_used))
        leaving = []
        while loaded and self.budget and overdraft([each.holding for each in (entry, *loaded)], self.budget) > 0:
            leaving.append(loaded.pop(0))
        return leaving or (loaded[:1] if entry.shortfall else [])

    async def _keep_budget(self, budget: int) -> None:
        """While there are requests, for models whose caches could together outgrow the budget."""
        try:
            while any(each.users or each.waiters for each in self._all):
                self._limit_caches(budget)
                # Apart, since whoever has the turn may be waiting for a request that only a new limit lets go on.
                if not self._shedding and self._surplus(budget):
                    self._shedding = asyncio.create_task(self._shed(budget))
                await asyncio.sleep(_KEEPING_SECONDS)
            self._limit_caches(budget)
        finally:
            self._keeper = None

    async def _shed(self, budget: int) -> None:
        try:
            async with self._turn:
                while entry := self._surplus(budget):
                    await _unload(entry, "to make room for a long request")
        finally:
            self._shedding = None

    def _surplus(self, budget: int) -> Entry | None:
        """The least recently used idle model, if running requests have outgrown the budget."""
        present = [each for each in self._all if each.model or each.loading]
        if overdraft([each.holding for each in present], budget) <= 0:
            return None
        return min((each for each in present if each.model and not each.users), key=lambda e: e.last_used, default=None)

    def _limit_caches(self, budget: int) -> None:
        present = [each for each in self._all if each.model or each.loading]
        for entry, limit in zip(present, cache_limits([each.holding for each in present], budget), strict=True):
            if entry.model and entry.share and entry.share.elastic:
                entry.paused = not limit.running
                entry.model.engine.limit_cache(limit)

    async def _departure(self) -> None:
        self._request_left.clear()
        await self._request_left.wait()


def not_in_library(name: str, names: Iterable[str]) -> HttpError:
    advice = f"did you mean {meant!r}?" if (meant := closest(name[:200], names)) else "`stoker pull` downloads one"
    message = f"the model {name!r:.200} was not found in the library; {advice}"
    return HttpError(404, message, "model", "model_not_found")


def _divide(entries: Sequence[Entry], machine: Hardware | None, asked: int | None) -> int:
    """Gives each entry its share of the budget, and returns the budget."""
    if not machine:
        raise ConfigError("tensor_parallel_size takes one model, and no memory_budget")
    budget = budget_of(asked, machine)
    models = [open_bundle(entry.config, entry.pins, quiet=True).outline for entry in entries]
    for entry, share in zip(entries, share_out(models, machine, asked), strict=True):
        entry.allot(share, machine)
    shares = ", ".join(f"{each.name} {human(each.reserved)}" for each in entries)
    logger.info("Budget   %s%s", human(budget), shares and f": {shares}")
    return budget


def _admit(entry: Entry) -> None:
    while entry.model and entry.waiters:
        if not (ready := entry.waiters.pop()).done():
            entry.users[ready] = time.time()
            ready.set_result(entry.model)


def _refuse(entry: Entry, error: Exception) -> None:
    while entry.waiters:
        if not (ready := entry.waiters.pop()).done():
            ready.set_exception(error)


async def _load_weights(entry: Entry) -> None:
    logger.info("Loading  %s", entry.name)
    entry.loading = True
    try:
        entry.adopt(await asyncio.to_thread(entry.load))
    finally:
        entry.loading = False


async def _unload(entry: Entry, why: str) -> None:
    if entry.model:
        await asyncio.to_thread(entry.give_up().close)
        await asyncio.to_thread(return_memory)
        logger.info("Unloaded %s, %s", entry.name, why)
