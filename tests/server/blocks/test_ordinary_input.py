"""What real clients send, though no specification has it."""

import json

import pytest

from stoker.server.http.bodies import parse_object
from tests.server.blocks.wire import ASKED, BODIES
from tests.server.harness import NAME

CHAT = "/v1/chat/completions"
ALL_BODIES = BODIES | {CHAT: {"model": NAME, "messages": ASKED}, "/v1/completions": {"prompt": "Hi"}}
FUNCTION = {"name": "weather", "arguments": '{"city": "Oslo"}'}
CALLED = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [{"id": "1", "function": FUNCTION}]}
RESULT = {"role": "tool", "tool_call_id": "1", "content": '{"celsius": 3}'}
USE = {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}}
UNTHINKING = {"reasoning_content": None}


def prompt_of(bot, http, path, **fields):
    response = http.post(path, content=json.dumps({"model": NAME, "max_tokens": 9, "stream": False} | fields))
    assert response.status_code == 200, response.text
    return bot.prompts[-1]


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        (r"a\ud83c [cut]", "a\ufffd [cut]"),
        (r"\uDF89\uD83C", "\ufffd\ufffd"),
        (r"\ud83c\ud83c\udf89", "\ufffd🎉"),
        (r"\\ud83c", r"\ud83c"),
        (r"\\\ud83c\\udf89", "\\\ufffd\\udf89"),
        (r"\ud55c", "한"),
    ],
)
def test_half_of_a_surrogate_pair_is_replaced(sent, read):
    assert parse_object(f'{{"a": "{sent}"}}'.encode()) == {"a": read}


def test_a_result_that_was_cut_inside_an_emoji(bot, http):
    assert "done \ufffd" in prompt_of(bot, http, CHAT, messages=[*ASKED, CALLED, RESULT | {"content": "done \ud83c"}])


def test_arguments_that_were_cut_inside_an_emoji(bot, http):
    call = {"id": "1", "function": FUNCTION | {"arguments": json.dumps({"city": "🎉\ud83c"})}}
    prompt = prompt_of(bot, http, CHAT, messages=[*ASKED, CALLED | {"tool_calls": [call]}, RESULT])
    assert '{"city": "🎉\ufffd"}' in prompt


@pytest.mark.parametrize(
    ("path", "limit"),
    [
        *((path, "max_tokens") for path in ALL_BODIES),
        (CHAT, "max_completion_tokens"),
        ("/v1/responses", "max_output_tokens"),
    ],
)
def test_minus_one_is_no_limit_and_no_seed(bot, http, path, limit):
    http.post(path, json=ALL_BODIES[path] | {limit: -1, "seed": -1}).raise_for_status()
    assert (bot.requests[-1].params.max_tokens, bot.requests[-1].params.seed) == (None, None)


@pytest.mark.parametrize(
    ("called", "result"),
    [
        (
            {"tool_calls": None, "function_call": FUNCTION},
            {"role": "function", "name": "weather", "tool_call_id": None},
        ),
        ({"tool_calls": [{"id": 1, "function": FUNCTION}]}, {"tool_call_id": 1, "content": {"celsius": 3}}),
        (UNTHINKING | {"content": [{"type": "thinking", "thinking": "Hm.", "signature": "a"}, USE]}, {}),
        ({"tool_calls": [], "content": [USE]}, {"content": [{"type": "input_text", "text": RESULT["content"]}]}),
        (UNTHINKING | {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]}, {}),
        ({"role": "model", "content": [{"type": "text", "text": None}]}, {"role": "ipython"}),
        ({"tool_calls": [{"type": "tool_call", "id": "1", "name": "weather", "args": USE["input"]}]}, {}),
        (
            {"tool_calls": None, "content": [USE]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": RESULT["content"]}]},
        ),
        (UNTHINKING | {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]}, {}),
        (UNTHINKING | {"reasoning": {"summary": [{"type": "summary_text", "text": "Hm."}]}}, {}),
    ],
)
def test_history_in_another_shape_gives_the_same_prompt(bot, http, called, result):
    expected = prompt_of(bot, http, CHAT, messages=[*ASKED, CALLED, RESULT])
    assert "Hm." in expected
    assert prompt_of(bot, http, CHAT, messages=[*ASKED, CALLED | called, RESULT | result]) == expected


@pytest.mark.parametrize("rows", [[{"celsius": 3}], [{"type": "snow", "cm": 3}], [{"text": "Cold", "score": 3}]])
def test_a_result_that_is_not_text_is_shown_as_json(bot, http, rows):
    call = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": {"city": "Oslo"}}
    turns = [{"role": "assistant", "content": [USE]}]
    turns.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": rows}]})
    for path, fields in {
        "/api/chat": {"messages": [*ASKED, CALLED, RESULT | {"content": rows}]},
        "/v1/responses": {"input": [*ASKED, call, {"type": "function_call_output", "call_id": "1", "output": rows}]},
        "/v1/messages": {"messages": [*ASKED, *turns]},
    }.items():
        assert json.dumps(rows) in prompt_of(bot, http, path, **fields)


def test_blanks_in_history_add_nothing(bot, http):
    said = {"role": "assistant", "content": "Cold."}
    expected = prompt_of(bot, http, CHAT, messages=[{"role": "system", "content": ""}, *ASKED, said, *ASKED])
    blank = said | {"function_call": {"name": "", "arguments": ""}, "tool_calls": [], "audio": None}
    assert prompt_of(bot, http, CHAT, messages=[{"role": "system", "content": None}, *ASKED, blank, *ASKED]) == expected


def test_a_prefix_is_continued(bot, http):
    started = {"role": "assistant", "content": "It is", "prefix": True}
    assert prompt_of(bot, http, CHAT, messages=[*ASKED, started]).endswith("assistant\nIt is")
