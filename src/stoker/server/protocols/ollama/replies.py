"""An answer, whole or as lines of JSON. The two routes differ only in where they put the text."""

import json
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from stoker.engine.request import Delta
from stoker.errors import EngineError
from stoker.llm.job import Job
from stoker.llm.model import Model
from stoker.server.exchange import Exchange
from stoker.server.http.bodies import Json
from stoker.server.http.errors import Problem, problem_of
from stoker.server.http.framing import ndjson
from stoker.server.ledger import work_of
from stoker.server.prelude import Prelude
from stoker.server.protocols.openai.logprobs import chat_logprobs

Wording = Callable[..., Json]  # `chat_text` or `generate_text`


def chat_text(text: str = "", **others: object) -> Json:
    return {"message": {"role": "assistant", "content": text, **others}}


def generate_text(text: str = "", **others: object) -> Json:
    return {"response": text, **others}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def finished(name: str, words: Json, reason: str) -> Json:
    """The answer to a request that only loads or unloads."""
    return _line(name, words) | {"done": True, "done_reason": reason}


def _line(name: str, words: Json) -> Json:
    return {"model": name, "created_at": timestamp(time.time()), **words, "done": False}


class ChatPrelude(Prelude):
    streams_by_default = True

    def heartbeat(self) -> bytes:
        return ndjson(_line(self.model_name, chat_text()))

    def failure(self, problem: Problem) -> bytes:
        return ndjson({"error": problem.message})

    def whole(self, answer: Json) -> bytes:
        return ndjson(answer)


class GeneratePrelude(ChatPrelude):
    def heartbeat(self) -> bytes:
        return ndjson(_line(self.model_name, generate_text()))


class OllamaExchange(Exchange):
    def __init__(self, job: Job, streamed: bool, model: Model, wording: Wording) -> None:
        super().__init__(job, streamed)
        self._name, self._tokenizer, self._wording = model.name, model.tokenizer, wording
        self._began, self._calls, self._cut = time.monotonic(), 0, False

    def answer(self) -> Json:
        self.job.raise_if_failed()
        return self._line(self._news()) | self.ending()

    def frames(self) -> bytes:
        steps = (step for step in self._news() if step.text or step.reasoning or step.tool_calls or step.logprob)
        return b"".join(ndjson(self._line([step])) for step in steps)

    def last_frames(self) -> bytes:
        try:
            self.job.raise_if_failed()
        except EngineError as error:
            return ndjson({"error": problem_of(error).message})
        return ndjson(self._line([]) | self.ending())

    def heartbeat(self) -> bytes:
        return ndjson(self._line([]))  # clients parse every line, so a blank one would not do

    def ending(self) -> Json:
        work = work_of(self.job)
        last = self.job.events[-1][1]
        assert work
        assert isinstance(last, Delta)
        seconds = {
            "total_duration": self.load_seconds + time.monotonic() - self._began,
            "load_duration": self.load_seconds,
            "prompt_eval_duration": work.prefill_seconds,
            "eval_duration": work.decode_seconds,
        }
        return {
            "done": True,
            "done_reason": "length" if self._cut else work.finish_reason,
            **({} if last.stop_reason is None else {"stop_reason": last.stop_reason}),
            "prompt_eval_count": work.prompt_tokens,
            "prompt_eval_cached_count": work.cached_tokens,
            "eval_count": work.generated_tokens,
            **{name: max(1, round(each * 1e9)) for name, each in seconds.items()},  # clients divide by them
        }

    def _news(self) -> list[Delta]:
        steps = [event for _, event in self.job.take() if isinstance(event, Delta)]
        self._cut |= any(step.finish_reason == "length" for step in steps)
        return steps

    def _line(self, steps: Sequence[Delta]) -> Json:
        calls = [
            {"id": call.id, "function": {"index": index, "name": call.name, "arguments": json.loads(call.arguments)}}
            for index, call in enumerate((call for step in steps for call in step.tool_calls), self._calls)
        ]
        self._calls += len(calls)
        others = {"thinking": "".join(step.reasoning for step in steps), "tool_calls": calls}
        words = self._wording("".join(step.text for step in steps), **{k: v for k, v in others.items() if v})
        if logprobs := [step.logprob for step in steps if step.logprob]:
            words["logprobs"] = chat_logprobs(self._tokenizer, logprobs)["content"]
        return _line(self._name, words)
