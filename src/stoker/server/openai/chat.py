"""`/v1/chat/completions`."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from stoker.chat.conversation import Conversation, read_conversation
from stoker.engine.request import Generated, Prefilled
from stoker.errors import RequestError
from stoker.runtime.job import Job
from stoker.runtime.model import Model
from stoker.runtime.results import Completion
from stoker.server.bodies import Json, choose_model, convert, wire_names
from stoker.server.openai.envelope import OpenAIExchange, ending
from stoker.server.openai.fields import GenerationRequest
from stoker.server.openai.logprobs import chat_logprobs, prompt_logprobs_field
from stoker.server.openai.unsupported import refuse_unsupported


class _ConversationFields(msgspec.Struct):
    messages: list[Any]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None


class _ChatRequest(GenerationRequest):
    logprobs: bool = False
    top_logprobs: int = 0
    add_special_tokens: bool = False


def conversation_of(body: Json) -> Conversation:
    return read_conversation(**msgspec.structs.asdict(convert(body, _ConversationFields)))


def prepare(model: Model, body: Json) -> "_ChatExchange":
    request = convert(body, _ChatRequest)
    model = choose_model(model, request.model)
    refuse_unsupported(body, "echo")
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    params = request.sampling(logprobs=request.top_logprobs if request.logprobs else None)
    with wire_names({"prompt": "messages", "logprobs": "top_logprobs", **request.renamed()}):
        prompt = model.chat_prompt(conversation_of(body), add_special_tokens=request.add_special_tokens)
        return _ChatExchange(model, Job(model.engine, [(prompt, params)]), request)


class _ChatExchange(OpenAIExchange):
    id_prefix = "chatcmpl"
    answer_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def answer_fields(self, completions: Sequence[Completion]) -> Json:
        (completion,), params = completions, self.job.requests[0].params
        choices = [
            {
                "index": index,
                "message": {"role": "assistant", "content": choice.text, "refusal": None},
                "logprobs": None if choice.logprobs is None else chat_logprobs(self.tokenizer, choice.logprobs),
                **ending(choice),
            }
            for index, choice in enumerate(completion.choices)
        ]
        extra = prompt_logprobs_field(self.tokenizer, completion.prompt_logprobs, params.prompt_logprobs)
        return {"choices": choices, **extra}

    def chunk_fields(self, prompt_index: int, event: Prefilled | Generated) -> Iterator[Json]:
        if isinstance(event, Prefilled):
            params = self.job.requests[0].params
            extra = prompt_logprobs_field(self.tokenizer, event.logprobs, params.prompt_logprobs)
            for index in range(params.n):
                yield _delta(index, {"role": "assistant", "content": ""}) | (extra if index == 0 else {})
            return
        if event.text or event.logprob:
            logprobs = chat_logprobs(self.tokenizer, [event.logprob]) if event.logprob else None
            yield _delta(event.choice, {"content": event.text}, logprobs)
        # The end has a chunk to itself: some clients drop the text of a chunk that has a finish reason.
        if event.finish_reason:
            yield _delta(event.choice, {}, last=event)


def _delta(index: int, delta: Json, logprobs: Json | None = None, last: Generated | None = None) -> Json:
    return {"choices": [{"index": index, "delta": delta, "logprobs": logprobs, **ending(last)}]}
