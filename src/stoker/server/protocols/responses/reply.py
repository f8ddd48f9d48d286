"""A reply as a response's items, or as the events that build them."""

import time
import uuid
from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

import msgspec

from stoker.engine.request import LOOP, Logprob, SamplingParams
from stoker.llm.job import Job
from stoker.llm.model import Model
from stoker.server.http.bodies import Json
from stoker.server.http.errors import Problem
from stoker.server.http.framing import sse
from stoker.server.prelude import Prelude
from stoker.server.protocols.blocks.exchange import Block, BlockExchange
from stoker.server.protocols.blocks.fields import seal
from stoker.server.protocols.openai.logprobs import chat_logprobs
from stoker.server.protocols.responses.client_tools import CLIENT_TOOLS, call_fields
from stoker.server.protocols.responses.request import ResponsesRequest, Turn
from stoker.server.protocols.responses.store import Record, Store, item_id
from stoker.server.protocols.responses.tools import InputStream, custom_input

_DONE = b"data: [DONE]\n\n"  # Open Responses asks for it, and OpenAI's SDKs take it
_AS_SENT = (
    "instructions",
    "max_output_tokens",
    "max_tool_calls",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "prompt_cache_key",
    "safety_identifier",
    "store",
    "tool_choice",
    "top_logprobs",
)


def echo(turn: Turn, params: SamplingParams, defaults: Mapping[str, float]) -> Json:
    """What was done, where that differs from what was asked: nothing is truncated, and hosted tools are left out."""
    request = turn.request
    summary = request.reasoning.summary or request.reasoning.generate_summary
    return {name: getattr(request, name) for name in _AS_SENT} | {
        "temperature": defaults.get("temperature", 1.0) if params.temperature is None else params.temperature,
        "top_p": defaults.get("top_p", 1.0) if params.top_p is None else params.top_p,
        "presence_penalty": params.presence_penalty or 0.0,
        "frequency_penalty": params.frequency_penalty or 0.0,
        "reasoning": {"effort": request.reasoning.effort, "summary": None if summary == "none" else summary},
        "text": {"format": _format(request), "verbosity": "medium"},
        "tools": turn.toolbox.echo,
        "truncation": "disabled",
        "background": False,
        "service_tier": "default",
    }


def _format(request: ResponsesRequest) -> Json:
    form = request.text.format
    if form is None or form.type != "json_schema":
        return {"type": form.type if form else "text"}
    named = {"name": form.name or "response", "description": form.description}
    return {"type": form.type, **named, "schema": form.schema, "strict": True}


class _Shape(NamedTuple):
    """A kind of item. Its text is under `field`, in a `part` of the list `holder` if it has parts."""

    item: str
    id_prefix: str
    text_event: str
    field: str = "text"
    holder: str = ""
    part: str = ""
    part_event: str = ""


_MESSAGE = _Shape("message", "msg", "output_text", "text", "content", "output_text", "content_part")
_REASONING = _Shape("reasoning", "rs", "reasoning_text", "text", "content", "reasoning_text", "content_part")
_SUMMARY = _Shape(
    "reasoning", "rs", "reasoning_summary_text", "text", "summary", "summary_text", "reasoning_summary_part"
)
_FUNCTION = _Shape("function_call", "fc", "function_call_arguments", "arguments")
_CUSTOM = _Shape("custom_tool_call", "ctc", "custom_tool_call_input", "input")


def _opening(key: str, model_name: str) -> Json:
    head = {"id": f"resp_{key}", "object": "response", "created_at": int(time.time()), "model": model_name}
    unknown = dict.fromkeys(("completed_at", "incomplete_details", "error", "usage"))
    return head | {"status": "in_progress", "output": []} | unknown


class ResponsePrelude(Prelude):
    """Its events are real ones, so the exchange goes on with their id and their `numbers`."""

    def __init__(self, model_name: str) -> None:
        super().__init__(model_name)
        self.response, self.numbers, self._begun = _opening(uuid.uuid4().hex, model_name), count(), False

    def heartbeat(self) -> bytes:
        kind, self._begun = "in_progress" if self._begun else "created", True
        return self._event(kind, self.response)

    def failure(self, problem: Problem) -> bytes:
        code = problem.code or ("server_error" if problem.status >= 500 else "invalid_prompt")
        failed = self.response | {"status": "failed", "error": {"code": code, "message": problem.message}}
        return self._event("failed", failed) + _DONE

    def _event(self, kind: str, response: Json) -> bytes:
        name = f"response.{kind}"
        return sse({"type": name, "sequence_number": next(self.numbers), "response": response}, name)


class ResponseExchange(BlockExchange):
    def __init__(self, model: Model, job: Job, turn: Turn, store: Store) -> None:
        super().__init__(job, turn.request.stream)
        self._turn, self._store, self._tokenizer = turn, store, model.tokenizer
        self._numbers = count()
        self._shape = _MESSAGE  # of the open item
        self._input = InputStream()  # of the open item, if it is a custom tool's
        self._place: Json = {}  # the fields by which an event points into it
        self._response = _opening(job.id, model.name) | echo(turn, job.requests[0].params, model.engine.defaults)

    def whole(self) -> Json:
        return self._response

    def first_frames(self) -> bytes:
        if isinstance(prelude := self.prelude, ResponsePrelude):
            self._response, self._numbers = self._response | prelude.response, prelude.numbers
        else:
            self._emit("created", response=self._response)
        return self.heartbeat()

    def heartbeat(self) -> bytes:
        """A real event, since Codex takes a stream of comments for a dead one."""
        self._emit("in_progress", response=self._response)
        return self.emitted()

    def last_frames(self) -> bytes:
        return super().last_frames() + _DONE

    def on_start(self) -> None:
        """The stream opened before the prompt was read."""

    def on_open(self, block: Block) -> None:
        if self._client_tool(block):
            return
        shape = self._shape = self._shape_of(block)
        self._input = InputStream()
        self._place = {"item_id": item_id(shape.id_prefix, self._response["id"], block.index)}
        self._place |= {"output_index": block.index} | ({f"{shape.holder}_index": 0} if shape.holder else {})
        self._emit("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if shape.holder:
            self._emit(f"{shape.part_event}.added", **self._place, part=self._part(block))

    def on_text(self, block: Block, text: str, logprobs: Sequence[Logprob]) -> None:
        if not self.streamed or self._client_tool(block):
            return
        if self._shape is not _CUSTOM:
            self._emit_delta(text, logprobs)
        elif self.in_partial_call:
            self._emit_delta(self._input.push(text))

    def on_close(self, block: Block) -> None:
        if name := self._client_tool(block):
            self._add_client_call(block, name)
            return
        shape, cut = self._shape, self.end and self.end.finish_reason == "length"
        item = self._item(block, "incomplete" if cut else "completed")
        if shape.holder:
            item[shape.holder] = [part := self._part(block)]
            self._emit(f"{shape.text_event}.done", **self._place, text=part["text"], **self._scores(block.logprobs))
            self._emit(f"{shape.part_event}.done", **self._place, part=part)
        else:
            item[shape.field] = custom_input(block.text) if shape is _CUSTOM else block.text
            if shape is _CUSTOM:
                self._emit_delta(self._input.rest(item[shape.field]))
            self._emit(f"{shape.text_event}.done", **self._place, name=item["name"], **{shape.field: item[shape.field]})
        if block.kind == "thought" and "reasoning.encrypted_content" in self._turn.request.include:
            item["encrypted_content"] = seal(block.text)
        self._response["output"].append(item)
        self._emit("output_item.done", output_index=block.index, item=item)

    def on_end(self) -> None:
        response, usage = self._response, self.usage
        if self.end and self.end.finish_reason == "length":
            reason = LOOP if self.end.stop_reason == LOOP else "max_output_tokens"
            response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        # Before the last event, which a client may answer at once.
        response["store"] = response["store"] and self._store.put(Record(response, self._turn.inputs))
        self._emit(response["status"], response=response)

    def on_failure(self, problem: Problem) -> None:
        error = {"code": "server_error", "message": problem.message}
        self._emit("failed", response=self._response | {"status": "failed", "error": error, "store": False})

    def _emit(self, kind: str, /, **fields: object) -> None:
        self.emit(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _emit_delta(self, text: str, logprobs: Sequence[Logprob] = ()) -> None:
        if text:
            self._emit(f"{self._shape.text_event}.delta", **self._place, delta=text, **self._scores(logprobs))

    def _client_tool(self, block: Block) -> str | None:
        kind = self._turn.toolbox.origin(block.name).kind
        return kind if block.kind == "call" and kind in CLIENT_TOOLS else None

    def _add_client_call(self, block: Block, name: str) -> None:
        """Its item holds the arguments as an object, so it is announced only once they have come."""
        item = call_fields(name, msgspec.json.decode(block.text or "{}", type=Json))
        item["id"] = item_id(CLIENT_TOOLS[name].id_prefix, self._response["id"], block.index)
        item |= {"call_id": block.call_id, "status": "completed"}
        self._emit("output_item.added", output_index=block.index, item=item | {"status": "in_progress"})
        self._response["output"].append(item)
        self._emit("output_item.done", output_index=block.index, item=item)

    def _shape_of(self, block: Block) -> _Shape:
        if block.kind == "call":
            return _CUSTOM if self._turn.toolbox.origin(block.name).kind == "custom" else _FUNCTION
        if block.kind == "thought":
            # A client that asks for a summary shows nothing else, so it gets the reasoning there.
            return _SUMMARY if self._response["reasoning"]["summary"] else _REASONING
        return _MESSAGE

    def _item(self, block: Block, status: str) -> Json:
        """Without its text."""
        item: Json = {"type": self._shape.item, "id": self._place["item_id"], "status": status}
        if block.kind == "call":
            origin = self._turn.toolbox.origin(block.name)
            item |= {"call_id": block.call_id, "name": origin.name, self._shape.field: ""}
            return item | ({"namespace": origin.namespace} if origin.namespace else {})
        item[self._shape.holder] = []
        return item | {"role": "assistant"} if block.kind == "text" else item | {"summary": []}

    def _part(self, block: Block) -> Json:
        extras = {"annotations": [], **self._scores(block.logprobs)} if self._shape is _MESSAGE else {}
        return {"type": self._shape.part, "text": block.text, **extras}

    def _scores(self, logprobs: Sequence[Logprob]) -> Json:
        return {"logprobs": chat_logprobs(self._tokenizer, logprobs)["content"]} if self._shape is _MESSAGE else {}
