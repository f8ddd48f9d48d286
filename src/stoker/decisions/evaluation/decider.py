"""What answers a file's requests, and the way to keep it busy."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from stoker.config import Config
from stoker.decisions.evaluation.card import Card
from stoker.decisions.questions import read_overrides
from stoker.errors import ConfigError, RequestError
from stoker.system.textfile import Json, each_parsed

logger = logging.getLogger("stoker")

CONCURRENCY = 32


class Decider(Protocol):
    """Takes and gives the System One protocol's JSON, from several threads at once."""

    def check(self, body: Json) -> None: ...
    def decide(self, body: Json) -> Json: ...
    def close(self) -> None: ...


class Reply(NamedTuple):
    response: Json
    seconds: float


@dataclass(frozen=True)
class Asking:
    """Whom to ask, and how. `overrides` are fields set in every request.

    `config.model` may be a server's URL. `name` chooses among its models, or among a local model's adapters.
    """

    config: Config
    overrides: Mapping[str, Any] = field(default_factory=dict)
    concurrency: int = CONCURRENCY
    name: str | None = None
    api_key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        read_overrides(self.overrides)

    @property
    def is_remote(self) -> bool:
        return self.config.model.lower().startswith(("http://", "https://"))

    def open(self) -> Decider:
        if not self.is_remote:
            from stoker.decisions.evaluation.local import LocalDecider

            return LocalDecider(self.config, self.name)
        from stoker.decisions.evaluation.remote import RemoteDecider

        if self.config != Config(model=self.config.model, seed=self.config.seed):
            logger.warning("a server has its own settings, so those for a local model are ignored")
        return RemoteDecider(self.config.model, self.name, self.api_key)

    @cached_property
    def card(self) -> Card:
        if not self.is_remote:
            from stoker.decisions.evaluation.local import local_card

            return local_card(self.config, self.name)
        from stoker.decisions.evaluation.remote import RemoteDecider

        with closing(RemoteDecider(self.config.model, self.name, self.api_key)) as server:
            return server.card()

    def check(self, decider: Decider, path: Path, lines: Iterable[tuple[int, Json | None]]) -> None:
        """Raises one ConfigError that names the lines which could not be answered."""
        naming: list[int] = []

        def check(number: int, body: Json | None) -> None:
            if body is not None:
                if not naming and body.get("model") not in (None, self.name, self.config.model):
                    naming.append(number)
                decider.check(body | dict(self.overrides))

        deque(each_parsed(path, lines, check), 0)
        if naming:
            logger.warning("%s, line %d names a model; every line is answered by MODEL", path, *naming)

    def replies(self, decider: Decider, path: Path, lines: Iterable[tuple[int, Json | None]]) -> Iterator[Reply]:
        """In the order of `lines`. One without a request gets an empty response."""

        def ask(number: int, body: Json | None) -> Reply:
            began = time.perf_counter()
            try:
                return Reply(decider.decide(body | dict(self.overrides)) if body else {}, time.perf_counter() - began)
            except RequestError as error:
                raise ConfigError(f"{path}, line {number}: {error}") from None

        pool = ThreadPoolExecutor(self.concurrency)
        waiting: deque[Future[Reply]] = deque()
        try:
            for line in lines:
                # The queue is longer than the pool, so that one slow answer does not leave the rest idle.
                while waiting and (waiting[0].done() or len(waiting) >= 4 * self.concurrency):
                    yield waiting.popleft().result()
                waiting.append(pool.submit(ask, *line))
            while waiting:
                yield waiting.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # those in flight end when the decider is closed
