"""Every field that the installed SDKs can send is in a list."""

import logging
from typing import Literal, get_args, get_origin

import ollama
import pydantic
import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_params
from anthropic.types.beta import message_create_params as beta_create_params
from ollama import _types as ollama_types
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import input_token_count_params, response_create_params
from typing_extensions import get_type_hints, is_typeddict

from stoker.errors import RequestError
from stoker.server.http import known
from stoker.server.http.known import MOST_LINES, Fields
from stoker.server.protocols.anthropic import request as messages
from stoker.server.protocols.ollama import chat as ollama_chat
from stoker.server.protocols.ollama import embed, generate
from stoker.server.protocols.openai import chat, completions, embeddings
from stoker.server.protocols.responses import request as responses

REQUESTS = [
    (chat_create_params.CompletionCreateParamsStreaming, chat.FIELDS),
    (completion_create_params.CompletionCreateParamsStreaming, completions.FIELDS),
    (embedding_create_params.EmbeddingCreateParams, embeddings.FIELDS),
    (response_create_params.ResponseCreateParamsStreaming, responses.FIELDS),
    (input_token_count_params.InputTokenCountParams, responses.FIELDS),
    (message_create_params.MessageCreateParamsStreaming, messages.FIELDS),
    (message_count_tokens_params.MessageCountTokensParams, messages.FIELDS),
    (beta_create_params.MessageCreateParamsStreaming, messages.FIELDS),
    (beta_count_params.MessageCountTokensParams, messages.FIELDS),
    (ollama_types.ChatRequest, ollama_chat.FIELDS),
    (ollama_types.GenerateRequest, generate.FIELDS),
    (ollama_types.EmbedRequest, embed.FIELDS),
    (ollama_types.EmbeddingsRequest, embed.LEGACY_FIELDS),
]
# Their values go to the model as they are, or to a reader that refuses what it does not know.
PASSED_ON = {"input_schema", "parameters", "action", "operation", "output", "images", "tool", "tool_changes", "thread"}


def objects_in(hint):
    if is_typeddict(hint) or (isinstance(hint, type) and issubclass(hint, pydantic.BaseModel)):
        return [hint]
    return [each for argument in get_args(hint) for each in objects_in(argument)]


def hints_of(kind):
    if is_typeddict(kind):
        return get_type_hints(kind)
    return {field.alias or name: field.annotation for name, field in kind.model_fields.items()}


def unlisted(kind, fields, path=""):
    hints = hints_of(kind)
    types = get_args(hints["type"]) if get_origin(hints.get("type")) is Literal else ()
    if types and all(map(fields.takes_whole, types)):
        return
    for name, hint in hints.items():
        if name in fields.inner:
            for each in objects_in(hint):
                yield from unlisted(each, fields.inner[name], f"{path}{name}.")
        elif name not in {*fields.refused, *fields.harmless} and (
            name not in fields.honoured or (objects_in(hint) and name not in PASSED_ON)
        ):
            yield path + name


@pytest.mark.parametrize(
    ("kind", "fields"), REQUESTS, ids=[f"{each.__module__}.{each.__name__}" for each, _ in REQUESTS]
)
def test_every_field_of_an_sdk_is_in_a_list(kind, fields):
    assert sorted(set(unlisted(kind, fields))) == []


def test_the_walk_finds_a_nested_field_that_is_in_no_list():
    fields = Fields(honoured=" ".join(ollama_types.ChatRequest.model_fields), options=Fields(honoured="seed"))
    assert {f"options.{name}" for name in ollama.Options.model_fields if name != "seed"} | {"messages", "tools"} == set(
        unlisted(ollama_types.ChatRequest, fields)
    )


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(known, "_warned", set())
    caplog.set_level(logging.WARNING, "stoker")
    return caplog


def test_an_unknown_field_gets_one_line(log):
    body = {"user": "a", "zest": 1, "messages": [{"role": "user", "content": "a", "zeal": 1}] * 2}
    for _ in range(2):
        chat.FIELDS.check(body)
    assert log.messages == [
        f"the request field {each!r} is unknown, and is ignored" for each in ("zest", "messages[].zeal")
    ]


def test_unknown_fields_cannot_fill_the_log(log):
    for start in (0, 1000):
        chat.FIELDS.check({f"{index}\n" + "a" * 1000: 1 for index in range(start, start + 1000)})
    assert len(log.messages) == MOST_LINES
    assert all(len(each) < 250 and "\n" not in each for each in log.messages)
    assert log.messages[-1].endswith("there will be no more")


def test_a_field_with_no_effect_gets_a_line(log):
    document = {"type": "document", "citations": {"enabled": True}}
    messages.FIELDS.check({"context_management": {"edits": []}, "messages": [{"content": [document] * 2}]})
    assert [each.partition(" has no effect")[0] for each in log.messages] == ["context_management", "citations.enabled"]


@pytest.mark.parametrize(
    ("fields", "body", "param"),
    [
        (chat.FIELDS, {"moderation": {"model": "a"}}, "moderation"),
        (responses.FIELDS, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (responses.FIELDS, {"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
        (messages.FIELDS, {"compaction": {"type": "summarize"}}, "compaction"),
        (messages.FIELDS, {"resumption": {"type": "enabled", "token": "a"}}, "resumption.token"),
        (chat.FIELDS, {"messages": [{}, {"audio": {"id": "a"}}]}, "messages[1].audio"),
        (responses.FIELDS, {"input": [{"role": "assistant", "tool_calls": [{}]}]}, "input[0].tool_calls"),
        (generate.FIELDS, {"width": 512}, "width"),
    ],
)
def test_a_field_is_refused_by_name(fields, body, param):
    with pytest.raises(RequestError, match="is not supported") as refusal:
        fields.check(body)
    assert refusal.value.param == param
