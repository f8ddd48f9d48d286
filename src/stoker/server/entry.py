"""One of the server's models, whether or not it is loaded."""

import asyncio
import gc
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from stoker.config import Config
from stoker.engine.stats import Stats
from stoker.llm.loading import return_free_heap
from stoker.llm.model import Model
from stoker.llm.survey import Facts, survey
from stoker.server.budget import Share

State = Literal["unloaded", "waiting", "loading", "loaded", "draining", "failed"]

_LEVELS = ("running", "waiting", "cache_used_bytes", "cache_idle_bytes", "cache_total_bytes")  # the rest only grow


@dataclass(eq=False)
class Entry:
    """Only the pool changes it. Each request has a future among `waiters`, and then among `users`."""

    config: Config
    model: Model | None = None
    share: Share | None = None
    context: int = 0
    last_used: float = 0.0  # Unix time
    failure: str | None = None  # of the last load
    loads: int = 0
    earlier: Stats = field(default_factory=Stats)  # the counters of engines that were unloaded
    loading: bool = False
    draining: bool = False
    waiters: set[asyncio.Future[Model]] = field(default_factory=set)
    users: set[asyncio.Future[Model]] = field(default_factory=set)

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

    @cached_property
    def facts(self) -> Facts:
        """May read files, so not for the event loop. They were downloaded at the start."""
        model = self.model
        return survey(replace(self.config, offline=True), model.tokenizer if model else None)

    @property
    def reads_images(self) -> bool:
        return self.model.vision is not None if self.model else self.facts.reads_images

    def load(self, *, progress: bool = False) -> Model:
        """Blocks. The caller passes the result to `adopt`."""
        return Model.load(self.share.config if self.share else self.config, progress=progress)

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
