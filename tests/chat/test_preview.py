"""The pieces of a call that is still being written join to the call that comes unstreamed."""

import json
import random

import pytest

from stoker.chat.formats.table import TOOL_FORMATS
from stoker.chat.formats.writing import write_calls
from stoker.chat.parsing.reply import ReplyParser
from stoker.chat.parsing.source import Source
from stoker.chat.request import ReplyReader
from stoker.engine.request import Delta
from stoker.errors import InvalidReplyError
from stoker.server.call_pieces import CallPieces
from tests.chat.test_parsing import cut, layout_of

BITS = [*"\"'\\\n\t {}[](),:=<`é世😀\x01", "def f(x):", "</", "null", "\\n", "\\u12", "    return 1\n"]
FILE = "".join(f'line {number}: print("é\\n")\n' for number in range(40))


def text_of(rng, length):
    return "x" + "".join(rng.choices(BITS, k=length))


def value_of(rng, depth=2):
    kinds = [lambda: text_of(rng, 20), lambda: rng.choice([1, -2.5, 1e20, True, None, "", [], {}])]
    if depth:
        kinds.append(lambda: [value_of(rng, depth - 1) for _ in range(rng.randint(1, 3))])
        kinds.append(lambda: {key: value_of(rng, depth - 1) for key in "ab"})
    return rng.choice(kinds)()


def arguments_of(rng):
    members = [
        ("text", text_of(rng, 120)),
        ("digits", text_of(rng, 30)),
        ("place", {"at": value_of(rng)}),
        ("count", 7),
    ]
    return dict(rng.sample(members, len(members)))


def streamed(name, pieces, finish="stop"):
    """What a client is sent: each call's name, its pieces, and whether it was finished."""
    reader, splitter, calls = ReplyReader(layout_of(name), None, partial_calls=True), CallPieces(), []
    for delta in (*(Delta(0, 0, each) for each in pieces), Delta(0, 0, "", finish_reason=finish)):
        for piece in splitter.of(reader.read(delta)):
            calls += [[piece.call.name, [], False]] * piece.first
            calls[piece.number][1].append(piece.text)
            calls[piece.number][2] = piece.last
    return calls


def joined(calls):
    return [(name, "".join(pieces)) for name, pieces, finished in calls if finished]


def whole(name, text, finish="stop"):
    return [(call.name, call.arguments) for call in ReplyParser(layout_of(name)).push(text, finish).calls]


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_pieces_join_to_the_unstreamed_call_however_the_text_is_cut(name):
    for seed in range(6):
        rng = random.Random(seed)
        calls = [("write", arguments_of(rng)) for _ in range(1 if name == "gpt-oss" else 1 + seed % 2)]
        text = write_calls(TOOL_FORMATS[name], calls)
        got = streamed(name, cut(text, seed))
        assert joined(got) == whole(name, text), text
        assert [(called, json.loads(arguments)) for called, arguments in joined(got)] == calls
        assert len(got[0][1]) > 4, text


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_file_lags_little_behind_the_model(name):
    text = write_calls(TOOL_FORMATS[name], [("write", {"text": FILE})])
    [(_, pieces, finished)] = streamed(name, cut(text[: text.index("line 39")], 0), "length")
    assert not finished
    assert "line 38" in "".join(pieces)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_damage_and_limits_never_finish_a_call_that_would_not_come_unstreamed(name):
    form, rng = TOOL_FORMATS[name], random.Random(name)
    noise = [*form.markers, *"{}[]\"'\\,", ""]
    for seed in range(12):
        text, finish = write_calls(form, [("write", arguments_of(rng))]), rng.choice(("stop", "length"))
        at = rng.randrange(len(text) // 2, len(text))
        text = text[:at] + (rng.choice(noise) + text[at + rng.choice((0, 1, 9)) :]) * (seed % 3 > 0)
        try:
            got = streamed(name, cut(text, seed), finish)
        except InvalidReplyError:
            assert not whole(name, text, finish), text
            continue
        assert joined(got) == whole(name, text, finish), text
        for _, pieces, finished in got:
            if not finished:
                assert finish == "length"
                with pytest.raises(json.JSONDecodeError):
                    json.loads("".join(pieces))


LONG = "a" * 200


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "hermes",
            f'<tool_call>{{"name":"write","arguments":{{"text":"{LONG}\\ud83d\\ude00\\u00e9\\/","count":1E2,}}}}',
        ),
        ("hermes", f'<tool_call>{{"name": "write", "arguments": {{"text": "{LONG}"}}\n</tool_call>'),
        ("hermes", f'<tool_call>{{"name": "write", "arguments": {{"text": "{LONG}", "text": "b"}}}}</tool_call>'),
        ("llama-3", f'{{"type": "function", "name": "write", "parameters": {{"text": "{LONG}"}}}} Done.'),
        ("qwen-xml", f"<function=write>\n<parameter=text>\n{LONG}\n<parameter=count>\n1\n</parameter>\n</function>"),
        ("qwen-xml", f"<tool_call>\n<function=write>\n<parameter=text>\n{LONG}\n</function>\n</tool_call>"),
        ("qwen-xml", f"<function=write><parameter=text>{LONG}</parameter><parameter=text>b</parameter></function>"),
        ("llama-4", f"[write(text='{LONG}\\x41\\d\\\n' 'b', flag=True)]"),
        ("llama-4", f'[write(text="""{LONG}\r\n\\101""", place=(1, 2))]'),
        ("lfm2", f"<|tool_call_start|>[write(text='{LONG} it's\n{LONG}')]<|tool_call_end|>"),
    ],
)
def test_a_long_call_with_a_slip_still_joins(name, text):
    got = streamed(name, text)
    assert len(got[0][1]) > 20
    assert joined(got) == whole(name, text)
    assert len(got) == len(joined(got)) == 1


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma-4", "lfm2", "llama-3"])
def test_the_cost_is_linear_in_the_length_of_a_call(name, monkeypatch):
    """By the calls of a source's inner step, and by the text that it copies."""
    advance, cost = Source._advance, []
    monkeypatch.setattr(Source, "_advance", lambda self, end: cost.append(1 + len(self._text)) or advance(self, end))
    totals = []
    for repeats in (1, 8):
        text = write_calls(TOOL_FORMATS[name], [("write", {"text": FILE * repeats})])
        cost.clear()
        streamed(name, [text[at : at + 4] for at in range(0, len(text), 4)])
        totals.append(sum(cost))
    assert totals[1] < 9 * totals[0]
