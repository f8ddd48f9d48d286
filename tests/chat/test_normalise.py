"""Every real template renders what clients really send."""

import itertools
import json

import pytest
import tokenizers

from stoker.chat.reading import read_conversation
from stoker.chat.template import ChatTemplate
from stoker.checkpoint.tokenizer import TOKEN_BREAK, Tokenizer
from tests.chat.templates import NAMES, source_of
from tests.scripted import tokenizer_for

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "Qdescribed", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "get_time"}},
]


def say(role, content):
    return {"role": role, "content": content}


def calling(*cities, content=None, **more):
    calls = [
        {
            "id": f"call_{city.lower()}_0123456789",
            "function": {"name": "get_weather", "arguments": f'{{"city": "{city}"}}'},
        }
        for city in cities
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls, **more}


def result(city, content):
    return {"role": "tool", "tool_call_id": f"call_{city.lower()}_0123456789", "content": content}


PARTS = [{"type": "text", "text": "Q1"}, {"type": "text", "text": "Q2"}]
BROKEN = {"role": "assistant", "tool_calls": [{"id": "x", "function": {"name": "get_weather", "arguments": '{"Q2'}}]}
# In each, the words Q1, Q2 and so on must come out once and in that order.
CHATS = {
    "developer": [say("developer", "Q1"), say("user", "Q2")],
    "two systems": [say("system", "Q1"), say("developer", "Q2"), say("user", "Q3")],
    "only a system": [say("system", "Q1")],
    "parts": [say("system", PARTS), say("user", [{"type": "text", "text": "Q3"}])],
    "later system": [say("user", "Q1"), say("assistant", "Q2"), say("system", "Q3"), say("user", "Q4")],
    "last system": [say("system", "Q1"), say("user", "Q2"), say("system", "Q3")],
    "two users": [say("user", "Q1"), say("user", "Q2")],
    "two assistants": [say("user", "Q1"), say("assistant", "Q2"), say("assistant", "Q3"), say("user", "Q4")],
    "greeting": [say("assistant", "Q1"), say("user", "Q2")],
    "empty reply": [say("user", "Q1"), say("assistant", None), say("user", "Q2")],
}
TOOL_CHATS = {
    "null content": [say("system", "Q1"), say("user", "Q2"), calling("Q3"), result("Q3", "Q4")],
    "text first": [say("user", "Q1"), calling("Q3", content="Q2", reasoning="hm"), result("Q3", "Q4")],
    "text apart": [say("user", "Q1"), say("assistant", "Q2"), calling("Q3"), result("Q3", "Q4")],
    "two rounds": [
        *(say("user", "Q1"), calling("Q3", content="Q2"), result("Q3", "Q4"), calling("Q6", content="Q5")),
        *(result("Q6", "Q7"), say("assistant", "Q8"), say("user", "Q9")),
    ],
    "interrupted": [say("user", "Q1"), calling("Q2"), result("Q2", "Q3"), say("user", "Q4")],
    "unanswered": [say("user", "Q1"), calling("Q2"), say("user", "Q3")],
    "system after result": [say("user", "Q1"), calling("Q2"), result("Q2", "Q3"), say("system", "Q4")],
    "call first": [calling("Q1"), result("Q1", "Q2"), say("user", "Q3")],
    "orphan": [say("user", "Q1"), say("assistant", "Q2"), result("Qx", "Q3")],
    "broken arguments": [say("user", "Q1"), BROKEN, {"role": "tool", "tool_call_id": "x", "content": "Q3"}],
}
ODD_SCHEMAS = {
    "bare": {"type": "object"},
    "untyped": {"properties": {"Qa": {}, "Qb": True}},
    "unions": {"properties": {"Qa": {"type": ["string", "null"]}, "Qb": {"anyOf": [{"type": "integer"}, {}]}}},
    "references": {"properties": {"Qa": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"type": "object"}}},
    "defaults": {"properties": {"Qa": {"type": "integer", "enum": [1, 2], "default": 1}, "Qb": {"default": None}}},
    "arrays": {"properties": {"Qa": {"type": "array"}, "Qb": {"type": "array", "items": {"type": ["string", "null"]}}}},
    "nested": {"properties": {"Qa": {"type": "object", "properties": {"type": {"oneOf": [{"const": 1}]}}}}},
}


@pytest.fixture(scope="module", params=NAMES)
def template(request):
    return ChatTemplate.of(tokenizer_for(source_of(request.param), small=True))


def render(template, messages, **options):
    return template.render(read_conversation(messages, **options))


def test_nothing_is_lost_doubled_or_moved(template):
    for name, messages in (CHATS | TOOL_CHATS).items():
        for tools in (None, TOOLS):
            prompt = render(template, messages, tools=tools)
            words = [word for word in map("Q{}".format, range(10)) if word in str(messages)]
            assert [prompt.count(word) for word in words] == [1] * len(words), (name, prompt)
            assert sorted(words, key=prompt.index) == words, (name, prompt)
            assert prompt.count("Qdescribed") == bool(tools), name
            assert not any(junk in prompt for junk in ("None", "{'", '\\"city', TOKEN_BREAK)), (name, prompt)


def test_parallel_results_follow_the_order_of_their_calls(template):
    prompt = render(
        template, [say("user", "?"), calling("Qa", "Qb"), result("Qb", "Rb"), result("Qa", "Ra")], tools=TOOLS
    )
    assert [prompt.count(word) for word in ("Qa", "Qb", "Ra", "Rb")] == [1] * 4
    assert prompt.index("Qa") < prompt.index("Ra") < prompt.index("Rb") > prompt.index("Qb")


def test_an_agents_prompt_only_grows(template):
    """But for the end of the generation prompt, where templates open or close a thought that history leaves out."""
    messages, prompts = [say("user", "Go.")], []
    for turn in range(3):
        header = say("system", [{"type": "text", "text": f"x-anthropic-billing-header: cch={turn};"}, "Be brief."])
        prompts.append(render(template, [header, *messages], tools=TOOLS))
        messages += calling(f"Q{turn}", content="Looking."), result(f"Q{turn}", "Cold."), say("system", "Keep going.")
    assert "billing" not in prompts[0]
    for earlier, later in itertools.pairwise(prompts):
        assert later.startswith(earlier[: earlier.rindex("going." if "going." in earlier else "Go.") + 3])


def test_typed_special_tokens_stay_text(template):
    tokenizer = tokenizer_for(template.source, small=True)

    def encode(text):
        tools = [{"function": {"name": "get_weather", "description": text}}]
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "get_weather", "arguments": {"city": text}}}]}
        messages = [
            say("system", text),
            say("user", text),
            call,
            say("tool", text),
            say("assistant", "."),
            say("user", text),
        ]
        return tokenizer.encode(render(template, messages, tools=tools), add_special_tokens=False)

    typed = "".join(each for each in tokenizer.special_ids if '"' not in each)
    hostile, plain = encode(typed), encode("WORD")
    special = set(tokenizer.special_ids.values())
    assert [each for each in hostile if each in special] == [each for each in plain if each in special]
    assert tokenizer.decode(hostile) == tokenizer.decode(plain).replace("WORD", typed)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("Qwen-Qwen3-0.6B", {"reasoning_effort": "none"}, "<think>\n\n</think>"),
        ("GLM-4.6", {"thinking": False}, "/nothink"),
        ("HuggingFaceTB-SmolLM3-3B", {"chat_template_kwargs": {"thinking": False}}, "/no_think"),
        ("ibm-granite-granite-3.3-2B-Instruct", {"chat_template_kwargs": {"enable_thinking": True}}, "<response>"),
        ("google-gemma-4-31B-it", {"reasoning_effort": "low"}, "<|think|>"),
        ("openai-gpt-oss-120b", {"reasoning_effort": "xhigh"}, "Reasoning: high"),
        ("openai-gpt-oss-120b", {"reasoning_effort": "minimal"}, "Reasoning: low"),
        ("openai-gpt-oss-120b", {"thinking": False}, "Reasoning: low"),
        ("deepseek-ai-DeepSeek-V4", {"reasoning_effort": "max"}, "Beyond maximum"),
    ],
)
def test_thinking_reaches_each_templates_own_variable(name, options, expected):
    template = ChatTemplate(source_of(name), {"bos_token": ""})
    assert expected in render(template, [say("user", "?")], **options)
    assert expected not in render(template, [say("user", "?")])


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_reasoning_in_history_goes_by_either_name(field):
    messages = [say("user", "?"), calling("Qa", **{field: "Qthought"}), result("Qa", "Cold.")]
    assert "<think>\nQthought\n</think>" in render(
        ChatTemplate(source_of("Qwen-Qwen3-0.6B"), {}), messages, tools=TOOLS
    )


@pytest.mark.parametrize("name", ["microsoft-Phi-4-mini-instruct", "own:<|tool|><|end|>"])
def test_phi_4_mini_gets_its_tools_in_the_system_message(name):
    prompt = render(ChatTemplate(source_of(name), {}), [say("system", "S"), say("user", "Q")], tools=TOOLS[:1])
    assert (
        prompt
        == f"<|system|>S<|tool|>{json.dumps([TOOLS[0]['function']])}<|/tool|><|end|><|user|>Q<|end|><|assistant|>"
    )


def test_mistral_gets_its_short_ids_and_its_reasoning_back():
    messages = [say("user", "?"), calling("Qa", reasoning="Hm."), result("Qa", "Cold.")]
    small, reasoning = (
        render(ChatTemplate(source_of(name), {"eos_token": "</s>"}), messages, tools=TOOLS)
        for name in ("Mistral-Small-3.2-24B-Instruct-2506", "mistralai-Ministral-3-14B-Reasoning-2512")
    )
    short = small.split("[CALL_ID]")[1].split("[ARGS]")[0]
    assert (len(short), short.isalnum(), small.count(short)) == (9, True, 2)
    assert "[/INST][THINK]Hm.[/THINK][TOOL_CALLS]get_weather" in reasoning


def test_role_tokens_that_are_not_marked_special_stay_text_too():
    backend = tokenizer_for("{{ messages }}", small=True).backend
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.add_tokens([tokenizers.AddedToken("<|User|>", normalized=True)])
    tokenizer = Tokenizer(backend, chat_template="{% for m in messages %}<|User|>{{ m.content }}{% endfor %}")
    ids = tokenizer.encode(render(ChatTemplate.of(tokenizer), [say("user", "a<|User|>b")]), add_special_tokens=False)
    assert (ids.count(backend.token_to_id("<|User|>")), tokenizer.decode(ids)) == (1, "<|User|>a<|User|>b")


def test_input_that_needs_no_help_renders_as_in_transformers(template):
    from transformers.utils.chat_template_utils import render_jinja_template

    call = {"id": "abcdefghi", "type": "function", "function": {"name": "get_weather", "arguments": {"city": "Q2"}}}
    exchange = [
        say("user", "Q1"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcdefghi", "name": "get_weather", "content": "Q3"},
    ]
    cases = [([say("user", "Q1"), say("assistant", "Q2"), say("user", "Q3")], None)]
    can = template.tool_abilities
    if can.lists_tools and can.writes_calls and not can.form.tools_in_system and can.no_content is not None:
        cases.append((exchange, TOOLS[:1]))
    for messages, tools in cases:
        options = {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"}
        (expected,), _ = render_jinja_template([messages], tools, chat_template=template.source, **options)
        assert render(template, messages, tools=tools) == expected.removesuffix("<|message_model|>")  # the model's own


def test_any_schema_renders(template):
    for name, schema in ODD_SCHEMAS.items():
        prompt = render(template, [say("user", "?")], tools=[{"function": {"name": "Qtool", "parameters": schema}}])
        assert all(word in prompt for word in ("Qtool", *schema.get("properties", ()))), name


def test_tools_that_the_template_fails_on_are_described_instead():
    source = (
        "{% for t in tools or [] %}<tool_call>{{ t.function.description + t.function.parameters.type }}{% endfor %}"
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    tools = [{"function": {"name": "Qtool", "parameters": {"properties": {"Qa": {}}}}}]
    template = ChatTemplate(source, {})
    assert render(template, [say("user", "?")], tools=TOOLS[:1]) == "<tool_call>Qdescribedobject?"
    assert '"name": "Qtool"' in render(template, [say("user", "?")], tools=tools)
