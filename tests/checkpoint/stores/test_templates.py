"""Our templates against the published ones. Only the wording of instructions may differ."""

import re

import pytest

from stoker.chat.formats.table import reasoning_format_of, tool_format_of
from stoker.chat.reading import read_conversation
from stoker.chat.template import ChatTemplate
from stoker.checkpoint.stores.templates import template_for
from tests.chat.test_normalise import TOOLS, calling, say
from tests.scripted import template

# ruff: noqa: RUF001  (DeepSeek's markers have full-width bars)

# Signs in a Go template, or a renderer's name.
PUBLISHED = {
    "<|im_start|>": "Qwen-Qwen2.5-7B-Instruct",
    "<|im_start|><think>": "Qwen-Qwen3-0.6B",
    "qwen3.5": "Qwen3.5-4B",
    "qwen3-coder": "Qwen3-Coder",
    "<start_of_turn>": "google-gemma-2-2b-it",
    "<|start_header_id|>": "meta-llama-Llama-3.2-3B-Instruct",
    "<|start_of_role|>": "ibm-granite-granite-3.3-2B-Instruct",
    "<|start|><|channel|>": "openai-gpt-oss-120b",
    "<｜User｜><｜Assistant｜><think>": "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "[INST]": "mistralai-Mistral-Nemo-Instruct-2407",
    "[SYSTEM_PROMPT][ARGS][THINK]": "mistralai-Ministral-3-14B-Reasoning-2512",
    "[SYSTEM_PROMPT][CALL_ID][ARGS]": "Mistral-Small-3.2-24B-Instruct-2506",
    "deepseek3.1": "deepseek-ai-DeepSeek-V3.1",
    "glm-4.7": "GLM-4.7-Flash",
    "[gMASK]<arg_key>": "GLM-4.6",
    "gemma4-large": "gemma4_31b_chat_template",
    "gemma4": "gemma4_e2b_chat_template",
    "glimmer": "glimmer_chat_template",
    "nemotron-3-nano": "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "nemotron-3.5-nano": "nemotron35_chat_template",
    "qwen3.8": "qwen38_chat_template",
    "lfm2": "LFM2.5-8B-A1B",
    "<|start_of_role|><tool_response>": "ibm-granite-granite-4.0",
    "<|assistant|>\n<|end|>": "microsoft-Phi-3.5-mini-instruct",
    "<|tool|><|end|>": "microsoft-Phi-4-mini-instruct",
}
# Sentences, between the markup that must be the same.
WORDING = re.compile(
    r"(?<=# Tools\n\n)[^#]*?(?=<tools>\n)|(?<=</tools>\n\n)(?:(?!<tool_call>\n).)*(?=<tool_call>\n\{\x22)"
    r"|(?<=</tools>\n\n)(?:If you|Write each call in).*?(?:</IMPORTANT>|just answer\.)"
    r"|Cutting Knowledge.*?\n\n|(?:Given the following|To call one).*?(?=\{\n)"
    r"|(?<=system<\|message\|>).*?(?=Knowledge cutoff)|(?<=commentary, final\.).*?(?=<\|end\|>)"
    r"|(?<=</tools>\n\n)[^<]*<tool_call>\{function-name\}.*?</tool_call>|(?<=set to xhigh\.)[^\n]*"
    r"|(?:You are a helpful assistant with access|These functions).*?(?=<tools>\n)|\. If a tool does not.*?request\."
    r"|(?:In this environment|Call a function).*?(?=// Tool metadata)|Here's an example.*?(?=# Valid)",
    re.DOTALL,
)
SYSTEM, QUESTION = say("system", "Be brief."), say("user", "Weather?")
ANSWER = say("assistant", "Fine.") | {"reasoning_content": "Hm."}


def called(*cities, **more):
    turn = calling(*cities, **more)
    return [turn, *(say("tool", "Sunny") | {"tool_call_id": call["id"]} for call in turn["tool_calls"])]


CONVERSATIONS = [
    ([SYSTEM, QUESTION], {"thinking": True}),
    ([SYSTEM, QUESTION, ANSWER, say("user", " And now?\n")], {"thinking": False}),
    ([SYSTEM, QUESTION, say("assistant", "It is")], {"continue_final_message": True}),
    ([SYSTEM, QUESTION], {"tools": TOOLS, "thinking": True}),
    ([SYSTEM, QUESTION, *called("Oslo"), *called("Rome")], {"tools": TOOLS, "thinking": False}),
    ([SYSTEM, QUESTION, *called("Oslo", "Rome", reasoning_content="Ask.")], {"tools": TOOLS, "thinking": True}),
    ([SYSTEM, QUESTION, *called("Oslo"), ANSWER, say("user", "More")], {"tools": TOOLS, "thinking": True}),
]


def rendered(source, messages, **options):
    chat = ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"})
    return chat.render(read_conversation(messages, **options))


@pytest.mark.parametrize("signs", PUBLISHED)
def test_it_writes_what_the_published_one_does(signs):
    ours, published = template_for(signs, signs), template(PUBLISHED[signs])
    for messages, options in CONVERSATIONS:
        texts = [WORDING.sub("", rendered(each, messages, **options)) for each in (ours, published)]
        assert texts[0].removeprefix("<s>") == texts[1].removeprefix("<s>")
    assert "bos_token" in ours or "bos_token" not in published
    if "DeepSeek" not in PUBLISHED[signs]:  # the published one has markers of calls, and cannot write them
        assert tool_format_of(ours) == tool_format_of(published)
    if "granite" not in PUBLISHED[signs]:  # it reasons only at a default system prompt's bidding
        assert reasoning_format_of(ours) == reasoning_format_of(published)


@pytest.mark.parametrize(
    ("signs", "expected"),
    [
        ("[INST] <<SYS>>", "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nQ [/INST] A </s><s>[INST] R [/INST]"),
        ("<｜User｜><｜Assistant｜>", "<s>S<｜User｜>Q<｜Assistant｜>A<｜end▁of▁sentence｜><｜User｜>R<｜Assistant｜>"),
        (
            "<|im_start|><|im_sep|>",
            "<|im_start|>system<|im_sep|>S<|im_end|><|im_start|>user<|im_sep|>Q<|im_end|><|im_start|>assistant<|im_sep|>A"
            "<|im_end|><|im_start|>user<|im_sep|>R<|im_end|><|im_start|>assistant<|im_sep|>",
        ),
        ("[INST] {{", "<s>[INST] Q[/INST] A</s>[INST] S\n\nR[/INST]"),
        ("[SYSTEM_PROMPT]", "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]Q[/INST]A</s>[INST]R[/INST]"),
        (
            "<|header_start|>",
            "<s><|header_start|>system<|header_end|>\n\nS<|eot|><|header_start|>user<|header_end|>\n\nQ<|eot|>"
            "<|header_start|>assistant<|header_end|>\n\nA<|eot|><|header_start|>user<|header_end|>\n\nR<|eot|>"
            "<|header_start|>assistant<|header_end|>\n\n",
        ),
    ],
)
def test_those_with_no_published_one_at_hand(signs, expected):
    messages = [say("system", "S"), say("user", "Q"), say("assistant", "A"), say("user", "R")]
    assert rendered(template_for(signs), messages) == expected
    with_tools = rendered(template_for(signs), [QUESTION, *called("Oslo")], tools=TOOLS)
    assert all(word in with_tools for word in ("Qdescribed", "Oslo", "Sunny"))


def test_gemma_declares_nested_arguments_as_its_published_template_does():
    stop = {"type": "object", "properties": {"at": {"type": "number", "nullable": True}}, "required": ["at"]}
    unit = {"type": "string", "description": "Which.", "enum": ["c", "f"]}
    schema = {"type": "object", "properties": {"unit": unit, "stops": {"type": "array", "items": stop}, "home": stop}}
    tools = [{"function": {"name": "route", "parameters": schema}}]
    ours, published = template_for("", "gemma4", "31.3B"), template("google-gemma-4-31B-it")
    assert rendered(ours, [QUESTION], tools=tools) == rendered(published, [QUESTION], tools=tools)
    assert rendered(template_for("", "gemma4", "8.0B"), [QUESTION]).endswith("<|turn>model\n")
