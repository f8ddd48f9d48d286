"""What a protocol makes of a request: a job for the engine, and the wording of its answer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from stoker.llm.job import Job
from stoker.server.http.bodies import Json
from stoker.server.prelude import Prelude


@dataclass
class Exchange(ABC):
    job: Job
    streamed: bool
    load_seconds: float = field(default=0.0, init=False)  # how long the request waited for its model
    prelude: Prelude | None = field(default=None, init=False)  # if one opened the stream meanwhile
    earlier_jobs: list[Job] = field(default_factory=list, init=False)

    @property
    def is_bulky(self) -> bool:
        """Whether wording the answer may take long enough to hold up other clients."""
        return any(
            each.params.logprobs is not None or each.params.prompt_logprobs is not None for each in self.job.requests
        )

    @abstractmethod
    def answer(self) -> Json:
        """The whole answer, once the job has ended."""

    def first_frames(self) -> bytes:
        """What opens the stream, or follows its prelude, before the job has any event."""
        return b""

    @abstractmethod
    def frames(self) -> bytes:
        """The stream's frames for the job's new events."""

    @abstractmethod
    def last_frames(self) -> bytes:
        """What closes the stream, once the job has ended well or failed."""

    @abstractmethod
    def heartbeat(self) -> bytes:
        """A frame that tells a waiting client that the stream is alive."""


class StagedExchange(Exchange):
    """Its answer takes several jobs, each made from the last one's results. It is never streamed."""

    @abstractmethod
    def advance(self) -> bool:
        """Once `job` has ended, moves it to `earlier_jobs` and puts the next in its place. False if there is none."""

    def frames(self) -> bytes:
        return b""

    last_frames = heartbeat = frames
