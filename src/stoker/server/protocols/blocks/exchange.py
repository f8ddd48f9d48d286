"""Cuts a reply's events into blocks. A whole answer is made by the same steps as a stream, so the two agree."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from stoker.engine.request import Delta, Logprob, Prefilled
from stoker.errors import EngineError
from stoker.llm.job import Job
from stoker.server.call_pieces import CallPieces, Piece
from stoker.server.exchange import Exchange
from stoker.server.http.bodies import Json
from stoker.server.http.errors import Problem, problem_of
from stoker.server.http.framing import sse

Kind = Literal["thought", "text", "call"]


@dataclass
class Usage:
    """`prompt_tokens` includes `cached_tokens`, and `completion_tokens` includes `reasoning_tokens`."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0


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

    def __init__(self, job: Job, streamed: bool) -> None:
        super().__init__(job, streamed)
        self.usage = Usage(len(job.requests[0].prompt))
        self.end: Delta | None = None
        self.in_partial_call = False
        self._logprobs: list[Logprob] = []  # of the answer's tokens whose text is still held back
        self._block: Block | None = None
        self._count, self._calls = 0, CallPieces()
        job.partial_calls = streamed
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
        for _, event in self.job.take():
            if isinstance(event, Prefilled):
                self.usage.cached_tokens = event.cached_tokens
                self.on_start()
            else:
                self._step(event)
        return self.emitted()

    def last_frames(self) -> bytes:
        try:
            self.job.raise_if_failed()
        except EngineError as error:
            self.on_failure(problem_of(error))
        return self.emitted()

    def _step(self, delta: Delta) -> None:
        self.usage.completion_tokens += delta.token_id is not None
        if delta.logprob and delta.reasoning_tokens == self.usage.reasoning_tokens:
            self._logprobs.append(delta.logprob)
        self.usage.reasoning_tokens = delta.reasoning_tokens
        pieces = list(self._calls.of(delta))
        if pieces and not pieces[0].first:  # the open call's, before any text that follows that
            self._add_piece(pieces.pop(0))
        if delta.reasoning:
            self._add("thought", delta.reasoning)
        if delta.text:
            self._add("text", delta.text, self._logprobs)
        if delta.text or delta.tool_calls:
            self._logprobs = []
        for piece in pieces:
            self._add_piece(piece)
        if delta.finish_reason:
            self._finish(delta)

    def _add_piece(self, piece: Piece) -> None:
        if piece.first:
            self._open("call", piece.call.id, piece.call.name)
        self.in_partial_call = not piece.last
        self._add("call", piece.text)
        if piece.last:
            self._close()  # an agent may start it while the next is written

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

    def _finish(self, end: Delta) -> None:
        self.end = end
        self.usage.completion_tokens += self.job.discarded_tokens
        if self._block and self._block.kind == "call":
            self._block = None  # It was cut off. Agents run a call when its block closes, so it is left open.
        if not self._count:
            self._open("text")  # clients take the first block without looking
        self._close()
        self.on_end()
