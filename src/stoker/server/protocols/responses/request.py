"""A Responses request, and the conversation that it holds or continues."""

from dataclasses import replace
from typing import Literal, NamedTuple

import msgspec

from stoker.chat.conversation import Conversation, Message
from stoker.chat.reading import read_effort
from stoker.engine.request import SamplingParams
from stoker.errors import RequestError
from stoker.server.http.bodies import Json, convert
from stoker.server.http.errors import HttpError
from stoker.server.http.known import Fields, warn_once
from stoker.server.protocols.blocks.fields import CHAT_ONLY, NO_EDITS, ReplyRequest, placed, read
from stoker.server.protocols.openai.fields import Constraint, generation_fields
from stoker.server.protocols.responses.history import ITEMS, read_history
from stoker.server.protocols.responses.store import Store
from stoker.server.protocols.responses.tools import TOOL_CHOICE, TOOLS, Toolbox

_WHY_MISSING = "it was not stored, or has been dropped (see --response-store-size)"


class _Reasoning(msgspec.Struct):
    effort: str | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None  # its earlier name
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class _Text(msgspec.Struct):
    format: _Format | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class _AdditionalTools(msgspec.Struct):
    tools: list[Json]


class ResponsesRequest(ReplyRequest, kw_only=True):
    input: str | list[Json] = msgspec.field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[Json] = msgspec.field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    text: _Text = msgspec.field(default_factory=_Text)
    max_output_tokens: int | None = None
    include: list[str] = msgspec.field(default_factory=list)
    top_logprobs: int = 0
    # Only repeated in the response
    metadata: Json = msgspec.field(default_factory=dict)
    max_tool_calls: int | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    def own_constraints(self) -> list[Constraint]:
        form = self.text.format
        if form is None or form.type == "text":
            return []
        if form.type == "json_schema" and form.schema is None:
            raise RequestError("text.format.schema is required", "text.format.schema")
        return [Constraint("json_schema", "text.format", {"type": "object"} if form.schema is None else form.schema)]

    def params(self) -> SamplingParams:
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        limit = self.max_tokens if self.max_output_tokens is None else self.max_output_tokens
        return self.sampling(max_tokens=limit, logprobs=self.top_logprobs if scored else None)


FIELDS = generation_fields(
    ResponsesRequest,
    # The server never edits a conversation: one that is too long is refused.
    harmless="truncation access_programs background_options image storage_routing client_metadata",
    refused=(*CHAT_ONLY, "background", "conversation", "prompt", "personality"),
    noted=NO_EDITS,
    inner={
        "input": ITEMS,
        "tools": TOOLS,
        "tool_choice": TOOL_CHOICE,
        "reasoning": Fields(_Reasoning, refused={"mode": ("standard",), "experimental": ()}),
        "text": Fields(_Text, format=Fields(_Format)),
    },
)


class Turn(NamedTuple):
    """`inputs` are all the items before the reply, with those of earlier responses."""

    request: ResponsesRequest
    inputs: list[Json]
    toolbox: Toolbox
    conversation: Conversation


def read_turn(body: Json, store: Store) -> Turn:
    request = convert(body, ResponsesRequest)
    request.check()
    FIELDS.check(body)
    if request.text.verbosity not in (None, "medium"):  # Codex sends it to any model with one of OpenAI's names
        warn_once("text.verbosity is ignored: no open model has such a setting")
    items = [*_earlier_items(request.previous_response_id, store), *_new_items(request, store)]
    tools, spoken = list(placed(request.tools, "tools")), []
    found: list[tuple[Json, str]] = []
    for item, where in items:
        if item.get("type") == "tool_search_output":
            found += placed(read(item, _AdditionalTools, where).tools, f"{where}.tools")
        if item.get("type") == "additional_tools":
            tools += placed(read(item, _AdditionalTools, where).tools, f"{where}.tools")
        else:
            spoken.append((item, where))
    if not (messages := read_history(spoken)):
        raise RequestError("input is required, and must hold a message", "input")
    if request.reasoning.context == "current_turn":
        start = max((index for index, each in enumerate(messages) if each.role == "user"), default=0)
        messages[:start] = [replace(each, reasoning=None) for each in messages[:start]]
    toolbox = Toolbox(tools, found)
    choice, allowed = toolbox.choice(request.tool_choice)
    thinking, effort = read_effort(request.reasoning.effort, "reasoning.effort")
    conversation = Conversation(
        (Message("system", request.instructions), *messages) if request.instructions else tuple(messages),
        template_variables=request.chat_template_kwargs,
        tools=tuple(toolbox.tools),
        tool_choice=choice,
        allowed_tools=allowed,
        parallel_calls=request.parallel_tool_calls,
        thinking=thinking,
        effort=effort,
    )
    return Turn(request, [item for item, _ in items], toolbox, conversation)


def no_such_response(response_id: str) -> HttpError:
    return HttpError(404, f"the response {response_id!r:.80} is not found: {_WHY_MISSING}", code="not_found")


def _earlier_items(response_id: str | None, store: Store) -> list[tuple[Json, str]]:
    if not response_id:
        return []
    if not (record := store.get(response_id)):
        raise RequestError(str(no_such_response(response_id)), "previous_response_id", "previous_response_not_found")
    return list(placed([*record.inputs, *record.response["output"]], "previous_response_id"))


def _new_items(request: ResponsesRequest, store: Store) -> list[tuple[Json, str]]:
    given = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
    return [(_resolved(item, where, store), where) for item, where in placed(given, "input")]


def _resolved(item: Json, where: str, store: Store) -> Json:
    if item.get("type") != "item_reference" and set(item) != {"id"}:
        return item
    if found := store.output_item(str(item.get("id"))):
        return found
    raise RequestError(f"{where} refers to {item.get('id')!r:.80}, which is not found: {_WHY_MISSING}", f"{where}.id")
