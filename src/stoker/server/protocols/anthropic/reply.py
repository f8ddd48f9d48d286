"""A reply as a message, or as the events that build one."""

from collections.abc import Sequence

import msgspec

from stoker.engine.request import Logprob
from stoker.llm.job import Job
from stoker.llm.model import Model
from stoker.server.http.bodies import Json
from stoker.server.http.errors import Problem
from stoker.server.http.framing import sse
from stoker.server.prelude import Prelude
from stoker.server.protocols.anthropic.errors import anthropic_error
from stoker.server.protocols.anthropic.request import MessagesRequest
from stoker.server.protocols.blocks.exchange import Block, BlockExchange
from stoker.server.protocols.blocks.fields import seal

_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagePrelude(Prelude):
    def heartbeat(self) -> bytes:
        return sse({"type": "ping"}, "ping")

    def failure(self, problem: Problem) -> bytes:
        return sse(anthropic_error(problem), "error")


class MessageExchange(BlockExchange):
    def __init__(self, model: Model, job: Job, request: MessagesRequest) -> None:
        super().__init__(job, request.stream)
        self._model, self._room = model.name, model.engine.max_model_len - self.usage.prompt_tokens
        self._hides_thoughts = bool(request.thinking and request.thinking.display == "omitted")
        self._content: list[Json] = []
        self._begun = False

    def whole(self) -> Json:
        usage = self._usage() | dict.fromkeys(("cache_creation", "inference_geo", "service_tier"))
        head = {"id": f"msg_{self.job.id}", "type": "message", "role": "assistant", "model": self._model}
        return {**head, "content": self._content, **self._ending(), "usage": usage}

    def heartbeat(self) -> bytes:
        self.on_start()
        self.emit("ping")
        return self.emitted()

    def on_start(self) -> None:
        """It waits for the count of cached tokens, but only until the first heartbeat: `message_delta` has it too."""
        if not self._begun:
            self._begun = True
            self.emit("message_start", message=self.whole())

    def on_open(self, block: Block) -> None:
        self.emit("content_block_start", index=block.index, content_block=self._as_content(block))

    def on_text(self, block: Block, text: str, logprobs: Sequence[Logprob]) -> None:
        if not (block.kind == "thought" and self._hides_thoughts):
            self._delta(block, *_DELTAS[block.kind], text)

    def on_close(self, block: Block) -> None:
        content = self._as_content(block)
        self._content.append(content)
        if block.kind == "thought":
            self._delta(block, "signature_delta", "signature", content["signature"])
        self.emit("content_block_stop", index=block.index)

    def on_end(self) -> None:
        self.emit("message_delta", delta=self._ending(), usage=self._usage())
        self.emit("message_stop")

    def on_failure(self, problem: Problem) -> None:
        self.emit("error", error=anthropic_error(problem)["error"])

    def _delta(self, block: Block, kind: str, field: str, text: str) -> None:
        self.emit("content_block_delta", index=block.index, delta={"type": kind, field: text})

    def _as_content(self, block: Block) -> Json:
        text = block.text
        if block.kind == "text":
            return {"type": "text", "text": text, "citations": []}
        if block.kind == "thought":
            shown, hidden = ("", text) if self._hides_thoughts else (text, "")
            return {"type": "thinking", "thinking": shown, "signature": text and seal(hidden)}
        return {
            "type": "tool_use",
            "id": block.call_id.replace("call_", "toolu_", 1),
            "name": block.name,
            "input": msgspec.Raw(text or "{}"),
            "caller": {"type": "direct"},
        }

    def _ending(self) -> Json:
        reason = self._stop_reason()
        matched = self.end.stop_reason if self.end and reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": matched, "stop_details": None, "container": None}

    def _stop_reason(self) -> str | None:
        params = self.job.requests[0].params
        if self.end is None:
            return None
        if self.end.finish_reason == "tool_calls":
            return "tool_use"
        if self.end.finish_reason == "length":
            full = self.usage.completion_tokens == self._room != params.max_tokens
            return "model_context_window_exceeded" if full else "max_tokens"
        return "stop_sequence" if self.end.stop_reason in params.stop else "end_turn"

    def _usage(self) -> Json:
        """Clients add the three input counts up, so a token is in only one. Writing the cache is free, and is none."""
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
            "server_tool_use": None,
        }
