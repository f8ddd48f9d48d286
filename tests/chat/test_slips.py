"""Replies that stray from their format: examples, drafts, calls without markers and broken headers."""

import pytest

from stoker.chat.conversation import Tool
from stoker.chat.formats.pattern import ReplyFormat
from stoker.chat.formats.table import HERMES, REASONING_FORMATS, TOOL_FORMATS
from stoker.chat.formats.writing import write_calls
from stoker.chat.parsing.reply import ReplyParser
from stoker.chat.parsing.source import Source
from tests.chat.templates import messages_of
from tests.chat.test_parsing import layout_of, parse

WRITE = ("write", {"text": "a"})
JSON = '{"name": "write", "arguments": {"text": "a"}}'
MARKED = [name for name, form in TOOL_FORMATS.items() if not messages_of(name) and not form.bare]
FINAL = "<|start|>assistant<|channel|>final<|message|>Yes."


def written(name, *calls):
    return write_calls(TOOL_FORMATS[name], calls)


@pytest.mark.parametrize("name", MARKED)
@pytest.mark.parametrize("tool", ["write", "wipe"])
def test_a_quoted_example_is_text(name, tool):
    call = written(name, (tool, {"text": "a"}))
    for text in (
        f"Like so:\n```xml\n{call}\n```\nThat is all.",
        f"Like `this`: ```xml\n{call}\n```",
        f"So:\n~~~\n{call}\n~~~",
        f"Write ``{call}`` there.",
    ):
        assert parse(layout_of(name), text) == ("", text, [])


@pytest.mark.parametrize("name", MARKED)
def test_code_does_not_hide_a_real_call(name):
    call = written(name, WRITE)
    for text in (
        f"```\nls\n```\n{call} Done.",
        f"```\nls\n```{call}",
        f"Run ```sh\nls```\n{call} Done.",
        f"It starts so:\n```\n{call[: call.rindex('text') + 5]}\n```\n{call}",
        f"A ` alone.\n{call} Done.",
        f"```\n{call}\n```",
    ):
        assert parse(layout_of(name), text)[2] == [WRITE], text


def test_a_tool_that_was_not_offered_is_called_only_at_the_end():
    call = written("hermes", ("wipe", {}))
    assert parse(layout_of("hermes"), f"Now.\n{call}") == ("", "Now.", [("wipe", {})])
    for text in (f"One writes {call} for that.", f"```\n{call}\n```"):
        assert parse(layout_of("hermes"), text) == ("", text, [])


@pytest.mark.parametrize("name", MARKED)
def test_a_draft_dropped_at_any_point_leaves_the_real_call(name):
    draft, layout = written(name, ("write", {"text": "which?"})), layout_of(name, start="within")
    for end in range(1, draft.index("?") + 1, 5):
        thought = f"Perhaps {draft[:end]} no."
        assert parse(layout, f"{thought}\n</think>\n\n{written(name, WRITE)}") == (thought, "", [WRITE])


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "glm-4.7"])
def test_a_draft_leaves_a_real_call_within_the_reasoning(name):
    draft = written(name, ("write", {"text": "which?"})).partition("?")[0]
    layout = layout_of(name, start="within")
    assert parse(layout, f"{draft}\n{written(name, WRITE, WRITE)}") == (draft, "", [WRITE] * 2)
    mention = ("write", {"text": "Use <tool_call> here"})
    assert parse(layout, written(name, mention)) == ("", "", [mention])


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "llama-3", "mistral"])
@pytest.mark.parametrize(
    "text",
    [
        JSON,
        f"\n```json\n{JSON}\n```\n",
        f"[{JSON}]",
        f"<tools>\n{JSON}\n</tools>",
        f"{JSON}\n</tool_call>",
        f"<tool_call>\n```json\n{JSON}\n```\n</tool_call>",
        f"<tool_call>{JSON}}}</tool_call>",
        f"<tool_call>{JSON[:-1]}\n</tool_call>",
        f"<tool_call>{JSON[:-2]},}},}}</tool_call>",
        "<tool_call>" + JSON.replace('"', "'") + "</tool_call>",
        f'{{"type": "function", "function": {JSON}}}',
        f'{{"tool_calls": [{{"id": "1", "function": {JSON}}}]}}',
        '{"tool": "write", "args": {"text": "a"}}',
        '{"parameters": {"text": "a"}, "name": "write"}',
    ],
)
def test_a_slip_with_one_meaning_is_a_call(name, text):
    assert parse(layout_of(name), text) == ("", "", [WRITE])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name": "write", "args": {"text": "a"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "write", "text": "a", "id": 1}</tool_call>'),
        ("hermes", f"<tool_call>{JSON.replace('write', 'functions.write')}</tool_call>"),
        ("hermes", written("qwen-xml", WRITE)),
        ("hermes", written("glm-4.5", WRITE)),
        ("mistral", "[TOOL_CALLS]write[ARGS]{'text': 'a',}"),
        ("gpt-oss", '<|channel|>commentary to=functions.write<|message|>{"text": "a",}'),
    ],
)
def test_a_slip_within_markers_keeps_its_arguments(name, text):
    assert parse(layout_of(name), text) == ("", "", [WRITE])


def test_slips_keep_every_call_and_character():
    assert parse(layout_of("hermes"), f"{JSON}\n{JSON}")[2] == [WRITE] * 2
    text = """Now.\n<tool_call>{'name': 'write', 'arguments': {'text': 'it\\'s "None",}', 'flag': True}}</tool_call>"""
    assert parse(layout_of("hermes"), text) == ("", "Now.", [("write", {"text": 'it\'s "None",}', "flag": True})])


@pytest.mark.parametrize(
    "text",
    [
        JSON.replace("write", "wipe"),
        f"{JSON} is how to call it.",
        f"Call it so: {JSON}",
        f"```json\n{JSON}\n```\nThat is the form.",
        '{"name": "write"}',
        '{"name": "write", "description": "Writes.", "parameters": {}}',
        "```python\nprint(1)\n```",
        JSON[:-2],
    ],
)
def test_other_json_is_an_answer(text):
    assert parse(layout_of("hermes"), text) == ("", text, [])


def test_no_slip_gets_round_a_grammar_or_a_limit():
    for layout in (ReplyFormat(HERMES, [Tool("write", strict=True)]), layout_of("hermes", constrained=True)):
        assert parse(layout, JSON) == ("", JSON, [])
    assert parse(layout_of("hermes"), JSON, "length") == ("", JSON, [])


@pytest.mark.parametrize("text", ['{"city": "Os', "```python\nprint", "[1, 2"])
def test_an_answer_that_cannot_be_a_call_streams_at_once(text):
    assert ReplyParser(layout_of("hermes")).push(text).text == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"<|channel|>commentary Be brief.<|end|>{FINAL}", ("Be brief.", "Yes.", [])),
        (f"<|channel|>analysisBe brief.<|end|>{FINAL}", ("Be brief.", "Yes.", [])),
        (f"Be brief.<|end|>{FINAL}", ("Be brief.", "Yes.", [])),
        (f"<|channel|>analysis Be brief.{FINAL}", ("Be brief.", "Yes.", [])),
        (f"<|channel|>analysis<|message|>Be brief.{FINAL}", ("Be brief.", "Yes.", [])),
        (f"<|channel|>thought<|message|>Be brief.<|end|>{FINAL}", ("Be brief.", "Yes.", [])),
        ("<|channel|>analysis Be brief.", ("Be brief.", "", [])),
        (
            f"<|channel|>analysis Look.<|start|>assistant{written('gpt-oss', WRITE)}",
            ("Look.", "", [WRITE]),
        ),
        ("<|channel|>finalYes.", ("", "Yes.", [])),
        ('<|channel|>commentary to=functions.write <|constrain|>json{"text": "a"}', ("", "", [WRITE])),
    ],
)
def test_a_broken_header_keeps_thinking_out_of_the_answer(text, expected):
    assert parse(layout_of("gpt-oss"), text) == expected


def test_think_tags_count_beside_a_models_own_markers():
    layout = ReplyFormat(HERMES, reasoning=REASONING_FORMATS["[THINK]"])
    assert parse(layout, "<think>Hm.</think>Yes") == parse(layout, "[THINK]Hm.[/THINK]Yes") == ("Hm.", "Yes", [])


def test_a_message_that_ends_within_a_call_leaves_the_next():
    call = written("gpt-oss", WRITE)
    draft, real = call[:-2], f"<|end|><|start|>assistant{call}"
    assert parse(layout_of("gpt-oss"), f"<|channel|>analysis<|message|>{draft}{real}") == (draft, "", [WRITE])
    assert parse(layout_of("gpt-oss"), draft + real) == ("", '{"text": "a', [WRITE])


def test_a_limit_within_a_broken_header_loses_nothing():
    assert parse(layout_of("gpt-oss"), "<|channel|>commentary We should", "length") == ("We should", "", [])
    assert parse(layout_of("gpt-oss"), "<|channel|>final It rai", "length") == ("", "It rai", [])


def test_a_model_may_reason_although_the_prompt_closed_its_reasoning():
    layout = layout_of("hermes", start="after")
    assert parse(layout, "<think>Hm.</think>Yes") == ("Hm.", "Yes", [])
    assert parse(layout, "</think>\n\nYes") == ("", "Yes", [])


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [
        ("hermes", "before", "<tool_call>\n"),
        ("hermes", "before", """<tool_call>{"name": \\'"""),
        ("qwen-xml", "within", "<function=write>\n<parameter=text>\nor "),
    ],
)
def test_a_loop_of_unfinished_calls_is_read_in_linear_time(name, start, unit, monkeypatch):
    advance, pieces = Source._advance, []
    monkeypatch.setattr(Source, "_advance", lambda self, end: pieces.append(advance(self, end)) or pieces[-1])
    text = unit * 500
    reasoning, answer, calls, _ = ReplyParser(layout_of(name, start=start)).push(text, "stop")
    assert ((reasoning + answer).strip(), calls) == (text.strip(), ())
    assert sum(map(len, pieces)) < 16 * len(text)
