"""A template is judged as the request will meet it."""

import pytest

from stoker.chat.conversation import EFFORTS
from stoker.chat.reading import read_conversation
from stoker.chat.reply_plan import plan_reply
from stoker.chat.template import ChatTemplate
from stoker.engine.request import SamplingParams
from tests.scripted import tokenizer_for

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}; {% endfor %}"
HI = [{"role": "user", "content": "Hi"}]
BRIEF = [{"role": "system", "content": "Be brief"}, *HI]
TOOLS = [{"function": {"name": "clock", "description": "The time"}}]


def only(*words, default):
    return (
        f"{{% set e = reasoning_effort | default('{default}') %}}"
        f"{{{{ e if e in {list(words)} else raise_exception('unknown effort') }}}}"
    )


def render(source, messages=HI, tool_source=None, **options):
    return ChatTemplate(source, {}, tool_source=tool_source).render(read_conversation(messages, **options))


def effort_of(source, **options):
    return render(f"{source}|{TURNS}", **options).partition("|")[0]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ 'High' if reasoning_effort == 'high' else 'Max' }}", "High High High High Max Max"),
        ("{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}", "low low high high max max"),
        ("{{ reasoning_effort }}", "low low medium high high high"),
        ("{{ {'high': 'A', 'max': 'B'}.get(reasoning_effort, '-') if thinking }}", "- - - A B B"),
        (
            only("low", "high", "max", default="max").replace("reasoning_effort", "thinking_effort"),
            "low low high high max max",
        ),
        (only("none", "high", default="none"), "high high high high high high"),
        (
            "{% if enable_thinking %}" + only("low", "medium", "xhigh", default="xhigh") + "{% endif %}",
            "low low medium xhigh xhigh xhigh",
        ),
    ],
)
def test_each_effort_becomes_the_nearest_that_the_template_knows(source, expected):
    assert [effort_of(source, reasoning_effort=each) for each in EFFORTS] == expected.split()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (only("none", "high", default="none"), ["none", "high", "none"]),
        (only("no_think", "low", "high", default="no_think"), ["no_think", "high", "no_think"]),
        (only("none", "low", "high", default="low"), ["none", "low", "low"]),
        ("{{ 'high' if reasoning_effort == 'high' else 'none' }}", ["none", "high", "none"]),
        ("{{ reasoning_effort | default('medium') }}", ["low", "medium", "medium"]),
        ("{{ raise_exception('it must think') if enable_thinking is false else 'on' }}", ["on", "on", "on"]),
    ],
)
def test_thinking_off_on_and_unsaid(source, expected):
    assert [effort_of(source, thinking=each) for each in (False, True, None)] == expected


@pytest.mark.parametrize(
    ("source", "budget"), [("{{ reasoning_effort }}", None), ("{{ 'Quick' if reasoning_effort == 'none' }}", 2048)]
)
def test_an_effort_is_a_budget_where_the_template_has_only_a_switch(source, budget):
    tokenizer = tokenizer_for(f"{source}{TURNS}<think>", small=True)
    template, conversation = ChatTemplate.of(tokenizer), read_conversation(HI, reasoning_effort="low")
    plan = plan_reply(template, tokenizer, conversation, template.render(conversation), SamplingParams())
    assert plan.params.thinking_budget == budget


def test_arguments_are_given_as_text_if_an_object_would_be_escaped():
    calls = (
        "{% for m in messages %}{% for c in m.tool_calls or [] %}{% set a = c.function.arguments %}"
        """{{ '[TOOL_CALLS][{"arguments": ' + (a if a is string else a | tojson | safe) + '}]' }}"""
        "{% endfor %}{% endfor %}"
    )
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": {"at": "Oslo"}}}]}
    assert render(TURNS + calls, [*HI, call]).endswith('[{"arguments": {"at": "Oslo"}}]')


@pytest.mark.parametrize("persona", ["Ada", ["Ada"], "Ada " * 2000], ids=["word", "list", "long"])
def test_probes_have_the_requests_variables(persona):
    source = "{{ raise_exception('who?') if not persona }}" + TURNS
    assert render(source, BRIEF, chat_template_kwargs={"persona": persona}) == "system: Be brief; user: Hi; "


def test_probes_have_tools_if_the_request_has():
    source = "{{ tools | tojson }}<tool_call>" + TURNS.replace(
        "messages", "messages if not tools or m.role != 'system'"
    )
    assert render(source, BRIEF).endswith("system: Be brief; user: Hi; ")
    assert render(source, BRIEF, tools=TOOLS).endswith("user: Be brief\n\nHi; ")


@pytest.mark.parametrize("marker", ["<tool_call>", ""])
def test_the_template_for_tools_is_used_only_with_tools(marker):
    for_tools = "{% for tool in tools %}{{ tool.function.description }}{% endfor %}" + f"{marker}. {TURNS}"
    assert render(TURNS, BRIEF, for_tools) == "system: Be brief; user: Hi; "
    assert render(TURNS, BRIEF, for_tools, tools=TOOLS) == f"The time{marker}. system: Be brief; user: Hi; "
