"""The server's models: loaded on demand, and unloaded least recently used once no cache can shrink any more."""

import asyncio
import gc
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Literal, Self

from stoker.checkpoint.open import Pins
from stoker.config import Config, ServerConfig
from stoker.config.schema import human
from stoker.engine.interface import Stats
from stoker.errors import ConfigError, EngineError, StokerError
from stoker.llm.bundle import open_bundle
from stoker.llm.loading import load_model
from stoker.llm.model import Model
from stoker.planning.devices import find_hardware
from stoker.planning.hardware import Hardware
from stoker.planning.sharing import Share, budget_of, share_out
from stoker.server.budget import Holder, cache_limits, overdraft
from stoker.server.facts import Facts, facts_of
from stoker.server.http.bodies import unknown_model
from stoker.server.http.errors import HttpError
from stoker.system.interpreter import lazy
from stoker.system.memory import return_free_heap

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

    @lazy
    def facts(self) -> Facts:
        """May read files, so not for the event loop. They were downloaded at the start."""
        model = self.model
        return facts_of(
            open_bundle(replace(self.config, offline=True), self.pins, quiet=True), model.tokenizer if model else None
        )

    @property
    def reads_images(self) -> bool:
        return self.model.vision is not None if self.model else self.facts.reads_images

    def load(self, *, progress: bool = False) -> Model:
        """Blocks. The caller passes the result to `adopt`."""
        allowance = self.share.allowance if self.share else None
        model = load_model(self.config, progress=progress, allowance=allowance, hardware=self.hardware, pins=self.pins)
        before, self.stamp = self.stamp, model.identity.stamp if model.identity else None
        if before and before != self.stamp:
            logger.warning("The files of %s have changed, so it no longer answers as it did.", self.name)
            vars(self).pop("facts", None)
        return model

    def adopt(self, model: Model) -> None:
        self.model, self.context, self.failure = model, model.engine.max_model_len, None
        self.loads += 1

    def give_up(self) -> Model:
        """The caller closes it."""
        model, self.earlier, self.model = self.model, replace(self._stats(), **dict.fromkeys(_LEVELS, 0)), None
        assert model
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
        self._aliases = aliases
        self._turn = asyncio.Lock()
        self._request_left = asyncio.Event()
        self._loads: dict[Entry, asyncio.Task[None]] = {}
        self._keeper: asyncio.Task[None] | None = None
        self._shedding: asyncio.Task[None] | None = None
        self._stopped = False

    @classmethod
    def open(cls, config: ServerConfig, *, progress: bool = False) -> Self:
        """Checks that every model exists and fits, and loads the first."""
        entries = [Entry(each) for each in config.each_model()]
        names = [name for entry in entries for name in entry.names]
        for pattern, name in config.aliases:
            if not pattern or name not in names:
                raise ConfigError(f"alias {pattern}={name} must be PATTERN=NAME, with NAME among {', '.join(names)}")
        budget = _divide(entries, config) if config.memory_budget or len(entries) > 1 else None
        entries[0].adopt(entries[0].load(progress=progress))
        return cls(entries, config.aliases, budget)

    @property
    def names(self) -> list[str]:
        return [name for entry in self.entries for name in entry.names]

    def described(self) -> list[Entry]:
        """Those whose facts can be read, so that one broken model does not spoil a listing. Not for the event loop."""
        readable = []
        for entry in self.entries:
            try:
                _ = entry.facts
                readable.append(entry)
            except StokerError as error:
                logger.warning("%s is not listed: %s", entry.name, error)
        return readable

    def find(self, asked: str | None, *, aliases: bool = True) -> tuple[Entry, str]:
        """The entry that answers for a name or an alias, and the true name: its own or an adapter's."""
        owners = {name: entry for entry in self.entries for name in entry.names}
        name = asked or self.entries[0].name
        # To Ollama's clients, a name with no tag and one with `:latest` are the same.
        spellings = name, name.removesuffix(":latest"), f"{name}:latest"
        name = next((each for each in spellings if each in owners), name)
        if aliases and name not in owners:
            matches = (meant for pattern, meant in self._aliases for each in spellings if fnmatchcase(each, pattern))
            name = next(matches, name)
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
        if entry.state == "loaded":
            _admit(entry)
        elif entry not in self._loads:
            self._loads[entry] = asyncio.create_task(self._load(entry))
        if not self._keeper and self.budget and sum(each.reserved for each in self.entries) > self.budget:
            self._keeper = asyncio.create_task(self._keep_budget(self.budget))
        try:
            yield ready
        finally:
            entry.waiters.discard(ready)
            entry.users.pop(ready, None)
            for other in self.entries:
                other.paused = False
            entry.last_used = time.time()
            self._request_left.set()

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
        for entry in self.entries:
            _refuse(entry, EngineError("the server is stopping"))
        await asyncio.to_thread(self.close)

    def close(self) -> None:
        for entry in self.entries:
            if model := entry.model:
                model.close()

    async def _load(self, entry: Entry) -> None:
        try:
            async with self._turn:
                if not entry.model and await self._make_room(entry):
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
                for other in self.entries:
                    other.draining = other in leaving
                if any(other.users for other in leaving):
                    await self._departure()
                else:
                    await _unload(leaving[0], f"to make room for {entry.name}")
        finally:
            for other in self.entries:
                other.draining = False
        return bool(entry.waiters)

    def _in_the_way(self, entry: Entry) -> list[Entry]:
        """Idle models before busy ones, and the least recently used first."""
        loaded = sorted((each for each in self.entries if each.model), key=lambda e: (bool(e.users), e.last_used))
        leaving = []
        while loaded and self.budget and overdraft([each.holding for each in (entry, *loaded)], self.budget) > 0:
            leaving.append(loaded.pop(0))
        return leaving

    async def _keep_budget(self, budget: int) -> None:
        """While there are requests, for models whose caches could together outgrow the budget."""
        try:
            while any(each.users or each.waiters for each in self.entries):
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
        present = [each for each in self.entries if each.model or each.loading]
        if overdraft([each.holding for each in present], budget) <= 0:
            return None
        return min((each for each in present if each.model and not each.users), key=lambda e: e.last_used, default=None)

    def _limit_caches(self, budget: int) -> None:
        present = [each for each in self.entries if each.model or each.loading]
        for entry, limit in zip(present, cache_limits([each.holding for each in present], budget), strict=True):
            if entry.model and entry.share and entry.share.elastic:
                entry.paused = not limit.running
                entry.model.engine.limit_cache(limit)

    async def _departure(self) -> None:
        self._request_left.clear()
        await self._request_left.wait()


def _divide(entries: Sequence[Entry], config: ServerConfig) -> int:
    """Gives each entry its share of the budget, and returns the budget."""
    if config.tensor_parallel_size > 1:
        raise ConfigError("tensor_parallel_size takes one model, and no memory_budget")
    hardware = find_hardware(config)
    budget = budget_of(config.memory_budget, hardware)
    models = [open_bundle(entry.config, entry.pins, quiet=True).outline for entry in entries]
    for entry, share in zip(entries, share_out(models, hardware, config.memory_budget), strict=True):
        entry.share, entry.context = share, share.context
        entry.hardware = None if hardware.gpus else hardware
    logger.info("Budget   %s: %s", human(budget), ", ".join(f"{each.name} {human(each.reserved)}" for each in entries))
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
