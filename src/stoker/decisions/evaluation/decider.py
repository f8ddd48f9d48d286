"""What answers a file's requests, and the way to keep it busy."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from stoker.config import Config
from stoker.decisions.questions import read_overrides
from stoker.errors import ConfigError, RequestError
from stoker.system.textfile import Json, parse_lines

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

    def replies(self, decider: Decider, path: Path, lines: Sequence[tuple[int, Json]]) -> Iterator[Reply]:
        """In the order of `lines`, which are all checked before this returns."""
        asked = [(number, body | dict(self.overrides)) for number, body in lines]
        for number, body in asked:
            if body.get("model") not in (None, self.name, self.config.model):
                logger.warning("%s, line %d names a model; every line is answered by MODEL", path, number)
                break
        parse_lines(path, asked, lambda _, body: decider.check(body))
        return self._run(decider, path, asked)

    def _run(self, decider: Decider, path: Path, lines: Sequence[tuple[int, Json]]) -> Iterator[Reply]:
        def ask(number: int, body: Json) -> Reply:
            began = time.perf_counter()
            try:
                return Reply(decider.decide(body), time.perf_counter() - began)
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
