"""`/v1/chat/completions`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

import msgspec

from stoker.chat.conversation import Conversation
from stoker.chat.reading import read_conversation
from stoker.engine.request import Delta, Prefilled
from stoker.errors import RequestError
from stoker.llm.job import Job
from stoker.llm.model import Model
from stoker.llm.results import Choice, Completion, call_data
from stoker.server.call_pieces import CallPieces
from stoker.server.http.bodies import Json, choose_model, convert, wire_names
from stoker.server.http.known import Fields
from stoker.server.protocols.openai.envelope import OpenAIExchange, ending
from stoker.server.protocols.openai.fields import GenerationRequest, generation_fields
from stoker.server.protocols.openai.history import MESSAGES, in_standard_form
from stoker.server.protocols.openai.logprobs import chat_logprobs, prompt_logprobs_field
from stoker.server.reply_size import reply_job

T = TypeVar("T")


class _Reasoning(msgspec.Struct):
    """OpenRouter's form."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None
    exclude: bool = False


class _Thinking(msgspec.Struct):
    """DeepSeek's form, and Anthropic's."""

    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = None


class _ConversationFields(msgspec.Struct):
    messages: list[Any]
    tools: list[Any] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    thinking: bool | _Thinking | None = None
    enable_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None


class _ChatRequest(GenerationRequest):
    logprobs: bool = False
    top_logprobs: int = 0
    add_special_tokens: bool = False
    thinking_token_budget: int | None = None
    include_reasoning: bool = True
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    thinking: bool | _Thinking | None = None

    def budget(self) -> int | None:
        nested = self.thinking.budget_tokens if isinstance(self.thinking, _Thinking) else None
        return _first(self.thinking_budget, self.thinking_token_budget, self.reasoning.max_tokens, nested)


TOOLS = Fields(
    honoured="type",
    harmless="cache_control items",
    whole="custom",
    function=Fields(honoured="name description parameters strict"),
)
FIELDS = generation_fields(
    _ChatRequest,
    _ConversationFields,
    harmless="prediction",
    refused=("echo",),
    inner={
        "messages": MESSAGES,
        "tools": TOOLS,
        "tool_choice": Fields(
            honoured="type",
            whole="custom",
            function=Fields(honoured="name"),
            allowed_tools=Fields(honoured="mode tools"),
        ),
        "reasoning": Fields(_Reasoning),
        "thinking": Fields(_Thinking),
    },
)


def conversation_of(body: Json) -> Conversation:
    fields = msgspec.structs.asdict(convert(body, _ConversationFields))
    reasoning, thinking = fields.pop("reasoning"), fields["thinking"]
    switch = thinking.type != "disabled" if isinstance(thinking, _Thinking) else thinking
    fields["thinking"] = _first(switch, fields.pop("enable_thinking"), reasoning.enabled)
    fields["reasoning_effort"] = _first(fields["reasoning_effort"], reasoning.effort)
    fields["messages"] = list(in_standard_form(fields["messages"]))
    match fields["messages"][-1:]:
        case [{"role": "assistant", "prefix": True} | {"role": "assistant", "partial": True}]:  # DeepSeek, Kimi
            fields["continue_final_message"] = True
    return read_conversation(**fields, images=True)


def _first(*values: T | None) -> T | None:
    return next((each for each in values if each is not None), None)


def prepare(model: Model, body: Json, reasoning_field: str = "reasoning_content") -> "_ChatExchange":
    request = convert(body, _ChatRequest)
    model = choose_model(model, request.model)
    FIELDS.check(body)
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    params = request.sampling(
        logprobs=request.top_logprobs if request.logprobs else None, thinking_budget=request.budget()
    )
    with wire_names({"prompt": "messages", "logprobs": "top_logprobs", **request.renamed()}):
        asked = model.chat_request(conversation_of(body), params, add_special_tokens=request.add_special_tokens)
        job = reply_job(model, asked)
    return _ChatExchange(model, job, request, reasoning_field)


class _ChatExchange(OpenAIExchange):
    id_prefix = "chatcmpl"
    answer_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: Model, job: Job, request: _ChatRequest, reasoning_field: str) -> None:
        super().__init__(model, job, request)
        self._reasoning_field = reasoning_field
        self._shows_reasoning = request.include_reasoning and not request.reasoning.exclude
        self._calls = [CallPieces() for _ in range(job.requests[0].params.n)]
        job.partial_calls = self.streamed

    def answer_fields(self, completions: Sequence[Completion]) -> Json:
        (completion,), params = completions, self.job.requests[0].params
        choices = [
            {
                "index": index,
                "message": self._message(choice),
                "logprobs": None if choice.logprobs is None else chat_logprobs(self.tokenizer, choice.logprobs),
                **ending(choice),
            }
            for index, choice in enumerate(completion.choices)
        ]
        extra = prompt_logprobs_field(self.tokenizer, completion.prompt_logprobs, params.prompt_logprobs)
        return {"choices": choices, **extra}

    def chunk_fields(self, prompt_index: int, event: Prefilled | Delta) -> Iterator[Json]:
        if isinstance(event, Prefilled):
            params = self.job.requests[0].params
            extra = prompt_logprobs_field(self.tokenizer, event.logprobs, params.prompt_logprobs)
            for index in range(params.n):
                yield _delta(index, {"role": "assistant", "content": ""}) | (extra if index == 0 else {})
            return
        index = event.choice_index
        reasoning = self._reasoning(event)
        if event.text or reasoning or event.logprob:
            logprobs = chat_logprobs(self.tokenizer, [event.logprob]) if event.logprob else None
            content = {"content": event.text} if event.text or not reasoning else {}
            yield _delta(index, reasoning | content, logprobs)
        for piece in self._calls[index].of(event):
            place = {"index": piece.number}
            if piece.first:  # clients join the strings of a call's deltas, so its id and name come only once
                yield _delta(index, {"tool_calls": [place | call_data(replace(piece.call, arguments=""))]})
            yield _delta(index, {"tool_calls": [place | {"function": {"arguments": piece.text}}]})
        # The end has a chunk to itself: some clients drop the text of a chunk that has a finish reason.
        if event.finish_reason:
            yield _delta(index, {}, last=event)

    def _message(self, choice: Choice) -> Json:
        content = None if choice.tool_calls and not choice.text else choice.text
        calls = {"tool_calls": list(map(call_data, choice.tool_calls))} if choice.tool_calls else {}
        return {"role": "assistant", "content": content, "refusal": None, **self._reasoning(choice), **calls}

    def _reasoning(self, source: Choice | Delta) -> Json:
        return {self._reasoning_field: source.reasoning} if source.reasoning and self._shows_reasoning else {}


def _delta(index: int, delta: Json, logprobs: Json | None = None, last: Delta | None = None) -> Json:
    return {"choices": [{"index": index, "delta": delta, "logprobs": logprobs, **ending(last)}]}
