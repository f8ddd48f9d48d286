"""What surrounds the choices in an answer or a stream: ids, usage and framing."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

import msgspec

from stoker.engine.request import Delta, Prefilled
from stoker.errors import EngineError
from stoker.llm.job import Job
from stoker.llm.model import Model
from stoker.llm.results import Choice, Completion
from stoker.server.exchange import Exchange
from stoker.server.http.bodies import Json
from stoker.server.http.errors import describe
from stoker.server.http.framing import SSE_COMMENT
from stoker.server.protocols.openai.fields import GenerationRequest


class OpenAIExchange(Exchange):
    id_prefix: ClassVar[str]
    answer_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: Model, job: Job, request: GenerationRequest) -> None:
        super().__init__(job, request.stream)
        self.tokenizer = model.tokenizer
        self._head = {"id": f"{self.id_prefix}-{job.id}", "created": int(time.time()), "model": model.name}
        self._streams_usage = bool(request.stream_options and request.stream_options.include_usage)

    @abstractmethod
    def answer_fields(self, completions: Sequence[Completion]) -> Json:
        """`choices`, and whatever else the route adds to a whole answer."""

    @abstractmethod
    def chunk_fields(self, prompt_index: int, event: Prefilled | Delta) -> Iterator[Json]:
        """The same, for each chunk that an event gives."""

    def answer(self) -> Json:
        completions = self.job.completions()
        fields = self.answer_fields(completions)
        return {**self._head, "object": self.answer_object, **fields, "usage": _usage(completions)}

    def frames(self) -> bytes:
        return b"".join(self._chunk(fields) for event in self.job.take() for fields in self.chunk_fields(*event))

    def last_frames(self) -> bytes:
        try:
            completions = self.job.completions()
        except EngineError as error:
            last = _frame(describe(error)[1])
        else:
            last = self._chunk({"choices": [], "usage": _usage(completions)}) if self._streams_usage else b""
        return last + b"data: [DONE]\n\n"

    def heartbeat(self) -> bytes:
        return SSE_COMMENT

    def _chunk(self, fields: Json) -> bytes:
        usage = {"usage": None} if self._streams_usage else {}
        return _frame({**self._head, "object": self.chunk_object, **usage, **fields})


def ending(source: Choice | Delta | None) -> Json:
    """A choice's last fields. Its reasons are null until it ends."""
    fields: Json = {"finish_reason": source and source.finish_reason, "stop_reason": source and source.stop_reason}
    if isinstance(source, Choice) and source.score is not None:
        fields |= {"score": source.score, "score_truncated": source.score_truncated}
    return fields


def _frame(data: Json) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


def _usage(completions: Sequence[Completion]) -> Json:
    prompt = sum(len(each.prompt_token_ids) for each in completions)
    sampled = [choice for each in completions for choice in (*each.choices, *each.discarded)]
    generated = sum(len(choice.token_ids) for choice in sampled)
    reasoning = sum(choice.reasoning_tokens for choice in sampled)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in completions)},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }
