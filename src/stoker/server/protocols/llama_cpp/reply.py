"""An answer in llama-server's form, whole or as a stream."""

from collections.abc import Sequence
from typing import Any

from stoker.engine.request import Delta
from stoker.llm.job import Job
from stoker.llm.model import Model
from stoker.server.exchange import Exchange
from stoker.server.http.bodies import Json
from stoker.server.http.errors import describe
from stoker.server.http.framing import SSE_COMMENT, sse
from stoker.server.ledger import work_of
from stoker.server.protocols.llama_cpp.request import LlamaRequest
from stoker.server.protocols.openai.logprobs import chat_logprobs


class LlamaExchange(Exchange):
    def __init__(self, model: Model, job: Job, request: LlamaRequest) -> None:
        super().__init__(job, request.stream)
        self._model, self._request = model, request
        self._predicted, self._has_new_line = 0, False
        self._last: Delta | None = None

    def answer(self) -> Json:
        self.job.raise_if_failed()
        return self._final(self._steps())

    def frames(self) -> bytes:
        return b"".join(sse(self._part([step]) | {"stop": False}) for step in self._steps())

    def last_frames(self) -> bytes:
        return sse(describe(failure)[1] if (failure := self.job.failure) else self._final([]))

    def heartbeat(self) -> bytes:
        return SSE_COMMENT

    def _steps(self) -> list[Delta]:
        return [event for _, event in self.job.take() if isinstance(event, Delta)]

    def _part(self, steps: Sequence[Delta]) -> Json:
        text, tokens = "".join(step.text for step in steps), [s.token_id for s in steps if s.token_id is not None]
        self._predicted, self._has_new_line = self._predicted + len(tokens), self._has_new_line or "\n" in text
        self._last = steps[-1] if steps else self._last
        part = {
            "index": 0,
            "content": text,
            "tokens": tokens if self.streamed or self._request.return_tokens else [],
            "id_slot": 0,
            "tokens_predicted": self._predicted,
            "tokens_evaluated": len(self.job.requests[0].prompt),
        }
        if logprobs := [step.logprob for step in steps if step.logprob]:
            worded = chat_logprobs(self._model.tokenizer, logprobs)["content"]
            for words, logprob in zip(worded, logprobs, strict=True):
                words["id"] = logprob.token_id
                for other, (token, _) in zip(words["top_logprobs"], logprob.top, strict=True):
                    other["id"] = token
            part["completion_probabilities"] = worded
        return part

    def _final(self, steps: Sequence[Delta]) -> Json:
        part, last, work, request = self._part(steps), self._last, work_of(self.job), self.job.requests[0]
        assert last and work
        word = last.stop_reason if isinstance(last.stop_reason, str) and last.stop_reason in self._stops() else ""
        answer = part | {
            "stop": True,
            "model": self._model.name,
            "generation_settings": {"n_ctx": self._model.engine.max_model_len, "stop": self._stops()},
            "prompt": self._model.detokenize(request.prompt),
            "has_new_line": self._has_new_line,
            "truncated": False,
            "stop_type": "word" if word else "limit" if last.finish_reason == "length" else "eos",
            "stopping_word": word,
            "tokens_cached": work.cached_tokens,
            "timings": {"cache_n": work.cached_tokens}
            | _timings("prompt", work.prompt_tokens - work.cached_tokens, work.prefill_seconds)
            | _timings("predicted", work.generated_tokens, work.decode_seconds),
        }
        paths = self._request.response_fields
        return {path: value for path in paths if (value := _at(answer, path)) is not None} if paths else answer

    def _stops(self) -> list[str]:
        stop = self.job.requests[0].params.stop
        return [stop] if isinstance(stop, str) else list(stop)


def _timings(name: str, count: int, seconds: float) -> Json:
    rates = {"per_token_ms": 1000 * seconds / max(count, 1), "per_second": count / seconds if seconds else 0.0}
    return {f"{name}_{key}": value for key, value in ({"n": count, "ms": 1000 * seconds} | rates).items()}


def _at(value: Any, path: str) -> object:
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value
