"""Replies in every format, whole, in pieces, cut short and damaged."""

import json
import random

import pytest

from stoker.chat.conversation import Conversation, Message, Tool
from stoker.chat.formats.pattern import ReplyFormat
from stoker.chat.formats.table import REASONING_FORMATS, TOOL_FORMATS
from stoker.chat.formats.writing import write_calls
from stoker.chat.parsing.reply import ReplyParser
from stoker.chat.reply_plan import start_of
from stoker.chat.template import ChatTemplate
from stoker.engine.request import ToolCall
from tests.chat.templates import FORMATS, NAMES, messages_of, source_of

THINK = REASONING_FORMATS["think>"]
SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "digits": {"type": ["string", "null"]},
        "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "flag": {"type": "boolean"},
        "place": {"$ref": "#/$defs/place"},
    },
    "$defs": {"place": {"type": "object"}},
}
TOOLS = Tool("write", "Writes.", SCHEMA), Tool("write_all", "Writes more.")
AWKWARD = {
    "text": '\n  a "b" \\n é 世界 }] </tool_call> <think>\n',
    "digits": "123",
    "count": 7,
    "flag": False,
    "place": {"at": [1.5, "x"]},
}
CALL = '<tool_call>\n{"name": "write_all", "arguments": {}}\n</tool_call>'


def layout_of(name, **options):
    return ReplyFormat(TOOL_FORMATS[name], TOOLS, messages_of(name) or THINK, **options)


def cut(text, seed):
    generator = random.Random(seed)
    ends = sorted(generator.sample(range(len(text)), len(text) // generator.randint(2, 12)))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]


def parse(layout, text, finish="stop"):
    """Reasoning, text and calls, once they are known to be the same a character at a time."""
    outcomes = []
    for pieces in ([text], text):
        parser = ReplyParser(layout)
        thoughts, texts, calls, _ = zip(*map(parser.push, pieces), parser.push("", finish), strict=True)
        calls = [(call.name, json.loads(call.arguments)) for step in calls for call in step]
        outcomes.append(("".join(thoughts), "".join(texts), calls))
    assert outcomes[0] == outcomes[1], text
    return outcomes[0]


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_values_keep_their_types_and_every_character(name):
    calls = [("write", AWKWARD), ("write_all", {})][: 1 if name == "gpt-oss" else 2]
    assert parse(layout_of(name), write_calls(TOOL_FORMATS[name], calls)) == ("", "", calls)


@pytest.mark.parametrize("name", NAMES)
def test_the_format_is_picked_from_the_template_and_reads_what_that_writes(name):
    template = ChatTemplate(source_of(name), {"bos_token": "", "eos_token": ""})
    assert template.tool_abilities.form is TOOL_FORMATS[FORMATS[name]]
    arguments = AWKWARD | {"text": 'a "b"\né'}
    call = Message("assistant", "", tool_calls=(ToolCall("write", json.dumps(arguments)),))
    history = template.render(Conversation((Message("user", "Qasked"), call), "closed", tools=TOOLS))
    turn = history.partition("Qasked")[2]
    if template.tool_abilities.form.bare == "{":  # a call with no marker must start the reply
        turn = turn[turn.index("{") :]
    layout = ReplyFormat(template.tool_abilities.form, TOOLS, template.abilities.reasoning)
    assert parse(layout, turn)[2] == [("write", arguments)], turn


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_call_that_the_limit_cuts_is_never_given_in_part(name):
    call = ("write", {"text": "ab", "count": 12})
    text = write_calls(TOOL_FORMATS[name], [call])
    for end in range(0, len(text), 3):
        assert parse(layout_of(name), text[:end], "length")[2] in ([], [call]), text[:end]


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_damaged_output_never_raises_and_never_depends_on_chunking(name):
    form, generator = TOOL_FORMATS[name], random.Random(name)
    noise = [*form.markers, *'{}[]"\\\n<', "<think>", "</think>", "NaN", ""]
    for _ in range(25):
        text = "<think>a</think>" * generator.randint(0, 1) + write_calls(form, [("write", {"text": "b", "count": 1})])
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(text) + 1)
            text = text[:at] + generator.choice(noise) + text[at + generator.choice((0, 1, 9)) :]
        calls = parse(layout_of(name), text, generator.choice(("stop", "length")))[2]
        assert all(called and isinstance(arguments, dict) for called, arguments in calls)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", 'Use <tool_call> like so, or <tool_call>{"name": 1}</tool_call>.'),
        ("hermes", '<tool_call>{"name": "write", "arguments": {"count": NaN}}</tool_call>'),
        ("llama-3", '{"name": "Ada", "parameters": {"age": 36}}'),
        ("granite", "[1, 2] and [a link](there)"),
        ("mistral", "[TOOL_CALLS]write[ARGS]{oops} Sorry."),
        ("qwen-xml", "A <function=write> tag."),
    ],
)
def test_what_only_looks_like_a_call_is_text(name, text):
    assert parse(layout_of(name), text) == ("", text, [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Hm.\n{CALL}", ("Hm.", "", [("write_all", {})])),
        (f"Hm.\n{CALL}\n</think>\n\n", ("Hm.", "", [("write_all", {})])),
        (f"Say {CALL} or not?</think>No.", (f"Say {CALL} or not?", "No.", [])),
    ],
)
def test_a_call_within_reasoning_counts_if_it_ends_the_turn(text, expected):
    assert parse(layout_of("hermes", start="within"), text) == expected


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("assistant\n", "<think>\nHm.\n</think>\n\nYes", ("Hm.", "Yes")),
        ("assistant\n", "Write <think> here", ("", "Write <think> here")),
        ("assistant\n<think>\n", "Hm.\n</think>\n\nYes", ("Hm.", "Yes")),
        ("assistant\n<think>\n", "Unfinished", ("Unfinished", "")),
        ("assistant\n<think>\n\n</think>\n\n", "Yes", ("", "Yes")),
    ],
)
def test_the_prompt_says_where_reasoning_stands(prompt, text, expected):
    start = start_of(THINK, Conversation((Message("user", "?"),), thinking=False), prompt)
    assert parse(layout_of("hermes", start=start), text)[:2] == expected


def test_text_and_calls_come_as_soon_as_they_are_settled():
    parser = ReplyParser(layout_of("hermes"))
    steps = [parser.push(piece) for piece in ("<think>a", "b</th", "ink>c <", "d <tool", CALL[5:], "\n<tool_call>")]
    assert [(step.reasoning, step.text, len(step.calls)) for step in steps] == [
        *(("a", "", 0), ("b", "", 0), ("", "c", 0)),
        *(("", " <d", 0), ("", "", 1), ("", "", 0)),
    ]


GLIMMER_CALL = (
    '<atem:function_calls>\n<atem:invoke name="write">\n<atem:parameter name="text">a</atem:parameter>\n'
    "</atem:invoke>\n</atem:function_calls>"
)
INKLING_CALL = '<|content_invoke_tool_json|>{"name":"write","args":{"text":"a"}}<|end_message|>'
WRITE = [("write", {"text": "a"})]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("glimmer", " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Yes.", ("Hm.", "Yes.", [])),
        ("glimmer", "<|message|>Yes.", ("", "Yes.", [])),
        ("glimmer", f" to=self<|message|>Hm.<|start|>assistant to=write<|message|>{GLIMMER_CALL}", ("Hm.", "", WRITE)),
        ("glimmer", f" to=user<|message|>{GLIMMER_CALL}", ("", "", WRITE)),
        ("glimmer", f" to=self<|message|>{GLIMMER_CALL}<|eom|>", (GLIMMER_CALL, "", [])),
        (
            "inkling",
            "<|message_model|><|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>```Now"
            f"<|end_message|><|message_model|>write{INKLING_CALL}<|message_model|>{INKLING_CALL}",
            ("Hm.", "```Now", WRITE * 2),
        ),
        ("inkling", "No header.", ("", "No header.", [])),
        ("phi-4-mini", '<|tool_call|>{"name": "write", "arguments": {"text": "a"}}<|/tool_call|>', ("", "", WRITE)),
        ("lfm2", '<|tool_call_start|>[write(text="a")] <|tool_call_end|>Checking.', ("", "Checking.", WRITE)),
        (
            "lfm2",
            '<|tool_call_start|>[{"name": "write", "arguments": {"text": "a"}}]<|tool_call_end|>',
            ("", "", WRITE),
        ),
    ],
)
def test_replies_as_models_write_them(name, text, expected):
    assert parse(layout_of(name), text) == expected


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("text='one\ntwo\r\n', from=1", {"text": "one\ntwo\r\n", "from": 1}),
        ("text='sed -n '1,9p' f.py', flag=True", {"text": "sed -n '1,9p' f.py", "flag": True}),
        ("text='it's (a=1, b=2)', max-len=None", {"text": "it's (a=1, b=2)", "max-len": None}),
        (r'text="\ud83d\ude00 a\/b \d"', {"text": "😀 a/b \\d"}),
        ("text=''", {"text": ""}),
    ],
)
def test_lfms_strings_are_read_as_its_template_writes_them(written, arguments):
    text = f"<|tool_call_start|>[write({written})]<|tool_call_end|>"
    assert parse(layout_of("lfm2"), text) == ("", "", [("write", arguments)])
