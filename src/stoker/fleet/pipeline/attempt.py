"""What a stage works with."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from stoker.errors import StokerError
from stoker.fleet.artifacts import Artifacts
from stoker.fleet.children import Children, Job
from stoker.fleet.fleet import Fleet
from stoker.fleet.intake import token_file, work_folder
from stoker.fleet.release import Release

T = TypeVar("T")

_WATCH_SECONDS = 0.1


@dataclass(frozen=True)
class Workshop:
    """What all attempts share. `restored` is set once a start has given the deployed submissions their memory."""

    fleet: Fleet
    artifacts: Artifacts
    children: Children
    serve_settings: Mapping[str, Any]
    prompts: tuple[str, ...]
    stopping: threading.Event = field(default_factory=threading.Event)
    restored: threading.Event = field(default_factory=threading.Event)


class Attempt:
    """One try at one stage. `release` is as it stood when that began."""

    def __init__(self, shop: Workshop, release: Release, stage: str) -> None:
        self.shop, self.release, self.stage = shop, release, stage
        self.name, self.config = release.submission_id, shop.fleet.config
        self.work = work_folder(self.config, self.name)
        self.children: list[Job] = []
        self.token = _read_token(self.work)

    @property
    def replaced(self) -> bool:
        """Whether the submission has been given another task since."""
        return self.shop.fleet.store.get(self.name).run != self.release.run

    def check(self) -> None:
        if self.replaced or self.shop.stopping.is_set():
            raise StokerError("interrupted")

    def log(self, text: str) -> None:
        self.shop.fleet.store.log(self.name, self.stage, self.redacted(text))

    def redacted(self, text: str) -> str:
        for token in filter(None, (self.token, os.environ.get("HF_TOKEN"))):
            text = text.replace(token, "[token]")
        return text

    def keep(self, **findings: Any) -> None:
        self.release = msgspec.structs.replace(self.release, **findings)
        self.shop.fleet.store.update(self.name, **findings)

    def in_child(self, work: Callable[..., T], result: type[T], **order: Any) -> T:
        self.children.append(child := self.shop.children.start(work, self.name, order, self.log))
        return msgspec.convert(child.result(), result)

    @asynccontextmanager
    async def patience(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.config.request_timeout):
                yield
        except TimeoutError:
            raise StokerError(f"no reply in {self.config.request_timeout} s; see --request-timeout") from None

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A stage that is no longer wanted has the processes that it waits on taken away, and so fails at once."""
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(_WATCH_SECONDS):
                if self.replaced or self.shop.stopping.is_set():
                    self._kill_children()
                if self.replaced:
                    with suppress(StokerError):  # the next task tries again, and reports it
                        self.shop.fleet.deployer.remove(self.name)

        watcher = threading.Thread(target=watch, name="interrupter", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()
            self._kill_children()

    def _kill_children(self) -> None:
        for child in list(self.children):
            child.kill()


def _read_token(work: Path) -> str | None:
    with suppress(FileNotFoundError):
        return token_file(work).read_text()
    return None
