"""Cuts a reply's events into blocks. A whole answer is made by the same steps as a stream, so the two agree."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from stoker.engine.request import Logprob
from stoker.errors import EngineError
from stoker.llm.events import CallArguments, CallStart, ChatJob, End, Started, Text, Thought, Usage
from stoker.server.exchange import Exchange
from stoker.server.http.bodies import Json
from stoker.server.http.errors import Problem, problem_of
from stoker.server.http.framing import sse

Kind = Literal["thought", "text", "call"]


@dataclass
class Block:
    """A run of reasoning or of text, or one call, whose text is its arguments."""

    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockExchange(Exchange):
    """`usage` counts no cached tokens until the prompt has been read, and `end` is None until the reply is over."""

    job: ChatJob

    def __init__(self, job: ChatJob, streamed: bool) -> None:
        super().__init__(job, streamed)
        self.usage = Usage(len(job.requests[0].prompt), 0)
        self.end: End | None = None
        self._block: Block | None = None
        self._count = 0
        self._frames: list[bytes] = []

    @abstractmethod
    def whole(self) -> Json:
        """The reply so far."""

    @abstractmethod
    def on_start(self) -> None: ...

    @abstractmethod
    def on_open(self, block: Block) -> None: ...

    @abstractmethod
    def on_text(self, block: Block, text: str, logprobs: Sequence[Logprob]) -> None: ...

    @abstractmethod
    def on_close(self, block: Block) -> None: ...

    @abstractmethod
    def on_end(self) -> None: ...

    @abstractmethod
    def on_failure(self, problem: Problem) -> None: ...

    def emit(self, kind: str, /, **fields: object) -> None:
        if self.streamed:
            self._frames.append(sse({"type": kind, **fields}, kind))

    def emitted(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)

    def answer(self) -> Json:
        self.job.raise_if_failed()
        self.frames()
        return self.whole()

    def frames(self) -> bytes:
        for event in self.job.news():
            match event:
                case Started():
                    self.usage = event.usage
                    self.on_start()
                case Thought():
                    self._add("thought", event.text)
                case Text():
                    self._add("text", event.text, event.logprobs)
                case CallStart():
                    self._open("call", event.id, event.name)
                case CallArguments():
                    self._add("call", event.text)
                    self._close()  # a call comes whole, and an agent may start it while the next is written
                case End():
                    self._finish(event)
        return self.emitted()

    def last_frames(self) -> bytes:
        try:
            self.job.raise_if_failed()
        except EngineError as error:
            self.on_failure(problem_of(error))
        return self.emitted()

    def _add(self, kind: Kind, text: str, logprobs: Sequence[Logprob] = ()) -> None:
        block = self._block if self._block and self._block.kind == kind else self._open(kind)
        block.pieces.append(text)
        block.logprobs += logprobs
        self.on_text(block, text, logprobs)

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> Block:
        self._close()
        self._block = Block(self._count, kind, call_id, name)
        self._count += 1
        self.on_open(self._block)
        return self._block

    def _close(self) -> None:
        if self._block:
            self.on_close(self._block)
            self._block = None

    def _finish(self, end: End) -> None:
        self.end, self.usage = end, end.usage
        if not self._count:
            self._open("text")  # clients take the first block without looking
        self._close()
        self.on_end()
