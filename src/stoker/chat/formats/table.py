"""The formats, and which of them a template has."""

# ruff: noqa: RUF001  (DeepSeek's markers have full-width bars)

from dataclasses import replace

from stoker.chat.formats.pattern import Either, Frame, Pattern, ReasoningFormat, Slot, Tags, ToolFormat

NAME, NUMBER, KEY, KIND, JSON = Slot.NAME, Slot.NUMBER, Slot.KEY, Slot.KIND, Slot.JSON

_SPACE = " \t\r\n"
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_DEEPSEEK_OPENING, _DEEPSEEK_CLOSING = ("<｜tool▁calls▁begin｜>",), ("<｜tool▁calls▁end｜>",)


def _usually(*pattern: str | Slot) -> Either:
    return Either(pattern, ())


def _sometimes(*pattern: str | Slot) -> Either:
    return Either((), pattern)


def _glm(gap: str, sign: str) -> ToolFormat:
    tags = Tags(("<arg_key>", KEY, f"</arg_key>{gap}", "<arg_value>"), f"</arg_value>{gap}", "</tool_call>")
    return ToolFormat((sign,), ("<tool_call>", NAME, gap, tags), separator=gap, padding=_SPACE)


def _dsml(block: str, gap: str = "") -> ToolFormat:
    tag = f"｜DSML｜{gap}"
    opening: Pattern = (f'<{tag}parameter name="', KEY, '" string="', KIND, '">')
    kinds = dict.fromkeys(_TYPES, "false") | {"string": "true"}
    tags = Tags(opening, f"</{tag}parameter>\n", f"</{tag}invoke>\n", kinds=kinds)
    call: Pattern = (f'<{tag}invoke name="', NAME, Either(('">\n', tags), ('"/>',)))
    return ToolFormat(("｜DSML｜", f"{gap}{block}>"), call, (f"<{tag}{block}>\n",), (f"</{tag}{block}>",), padding="\n")


def _invocations(block: str, prefix: str = "") -> ToolFormat:
    tags = Tags((f'<{prefix}parameter name="', KEY, '">'), f"</{prefix}parameter>\n", f"</{prefix}invoke>\n")
    call: Pattern = (f'<{prefix}invoke name="', NAME, '">\n', tags)
    return ToolFormat((f"<{block}>",), call, (f"<{block}>\n",), (f"</{block}>",), padding="\n")


_QWEN_TAGS = Tags(("<parameter=", KEY, ">"), "</parameter>\n", "</function>", pad="\n")
_KIMI_TAGS = Tags(
    ('<|open|>argument key="', KEY, '" type="', KIND, '"<|sep|>'),
    "<|close|>argument<|sep|>",
    "<|close|>call<|sep|>",
    kinds={name: name for name in _TYPES},
    key_escapes=(("&", "&amp;"), ('"', "&quot;")),
)

# In the order in which they are tried against a template.
TOOL_FORMATS = {
    "gpt-oss": ToolFormat(
        ("<|channel|>", "<|message|>"),
        ("<|channel|>commentary to=functions.", NAME, " <|constrain|>json<|message|>", JSON),
        preamble=("<|start|>assistant<|channel|>commentary<|message|>", "<|end|>"),
    ),
    "glimmer": replace(
        _invocations("atem:function_calls", "atem:"),
        header=(" to=", NAME, "<|message|>"),
        separator="<|eom|><|start|>assistant",
        preamble=("<|start|>assistant to=user<|message|>", "<|eom|>"),
    ),
    "inkling": ToolFormat(
        ("<|content_invoke_tool_json|>",),
        ("<|content_invoke_tool_json|>", Slot.OBJECT, "<|end_message|>"),
        arguments_key="args",
        space="",
        header=("<|message_model|>", NAME),
    ),
    "minimax-m2": _invocations("minimax:tool_call"),
    "lfm2": ToolFormat(
        ("List of tools: ",),
        (NAME, Slot.PYTHON),
        ("<|tool_call_start|>", "["),
        ("]", "<|tool_call_end|>"),
        ", ",
        padding=_SPACE,
        inner_quotes=True,
    ),
    "phi-4-mini": ToolFormat(
        ("<|tool|>", "<|/tool|>"),
        (Slot.OBJECT,),
        (_usually("<|tool_call|>"), "["),
        ("]", _usually("<|/tool_call|>")),
        ", ",
        padding=_SPACE,
        bare="[",
        tools_in_system=True,
    ),
    "nemotron-nano-2": ToolFormat(
        ("<TOOLCALL>",), (Slot.OBJECT,), ("<TOOLCALL>", "["), ("]", "</TOOLCALL>"), ", ", padding=_SPACE
    ),
    "gemma-4": ToolFormat(("<|tool_call>",), ("<|tool_call>", "call:", NAME, Slot.GEMMA, "<tool_call|>")),
    "qwen-xml": ToolFormat(
        ("<function=", "<parameter="),
        (_usually("<tool_call>\n"), "<function=", NAME, ">\n", _QWEN_TAGS, _usually("\n</tool_call>")),
        separator="\n",
        padding=_SPACE,
    ),
    "glm-4.5": _glm("\n", "</arg_key>\n"),
    "glm-4.7": _glm("", "<arg_key>"),
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4": _dsml("tool_calls"),
    "deepseek-v4.1": _dsml("calls", " "),
    "deepseek-v3": ToolFormat(
        (*_DEEPSEEK_OPENING, "```json"),
        ("<｜tool▁call▁begin｜>", "function<｜tool▁sep｜>", NAME, "\n```json\n", JSON, "\n```", "<｜tool▁call▁end｜>"),
        _DEEPSEEK_OPENING,
        _DEEPSEEK_CLOSING,
        separator="\n",
    ),
    "deepseek-v3.1": ToolFormat(
        _DEEPSEEK_OPENING,
        ("<｜tool▁call▁begin｜>", NAME, "<｜tool▁sep｜>", JSON, "<｜tool▁call▁end｜>"),
        _DEEPSEEK_OPENING,
        _DEEPSEEK_CLOSING,
    ),
    "kimi-k2": ToolFormat(
        ("<|tool_calls_section_begin|>",),
        (
            *("<|tool_call_begin|>", _usually("functions."), NAME, ":", NUMBER),
            *("<|tool_call_argument_begin|>", JSON, "<|tool_call_end|>"),
        ),
        ("<|tool_calls_section_begin|>",),
        ("<|tool_calls_section_end|>",),
        call_id="functions.{name}:{number}",
    ),
    "kimi-k3": ToolFormat(
        ("<|open|>", "<|sep|>"),
        ('<|open|>call tool="', NAME, '" index="', NUMBER, '"<|sep|>', _KIMI_TAGS),
        ("<|open|>tools<|sep|>",),
        ("<|close|>tools<|sep|>",),
    ),
    "mistral": ToolFormat(
        ("[TOOL_CALLS]", "[ARGS]"), ("[TOOL_CALLS]", NAME, _sometimes("[CALL_ID]", NUMBER), "[ARGS]", JSON)
    ),
    "mistral-nemo": ToolFormat(
        ("[TOOL_CALLS]",), (Slot.OBJECT,), (_usually("[TOOL_CALLS]"), "["), ("]",), ", ", bare="["
    ),
    "granite": ToolFormat(
        ("<|tool_call|>", "<|start_of_role|>"),
        (Slot.OBJECT,),
        (Either(("<|tool_call|>",), ("<tool_call>",), ()), "["),
        ("]",),
        ", ",
        padding=_SPACE,
        bare="[",
    ),
    "hermes": ToolFormat(
        ("<tool_call>",), ("<tool_call>\n", Slot.OBJECT, "\n</tool_call>"), separator="\n", padding=_SPACE
    ),
    "llama-3": ToolFormat(
        ('"parameters"', "ipython"),
        (_sometimes("<|python_tag|>"), Slot.OBJECT),
        separator="; ",
        bare="{",
        arguments_key="parameters",
    ),
    "llama-4": ToolFormat(
        ("<|header_start|>", "ipython"),
        (NAME, Slot.PYTHON),
        (_sometimes("<|python_start|>"), "["),
        ("]", _sometimes("<|python_end|>")),
        ", ",
        bare="[",
    ),
}
HERMES = TOOL_FORMATS["hermes"]

_KIMI_ANSWER = ("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>")

# By the text that shows a template to have it.
REASONING_FORMATS = {
    "<|channel|>": ReasoningFormat(
        "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>", channels=True
    ),
    " to=self": ReasoningFormat(
        " to=self<|message|>",
        "<|eom|><|start|>assistant",
        " to=user<|message|>",
        channels=True,
        frame=Frame("<|start|>", ("<|message|>",), "<|eom|>", "to=self"),
    ),
    "<|content_thinking|>": ReasoningFormat(
        "<|message_model|><|content_thinking|>",
        "<|end_message|>",
        "<|message_model|><|content_text|>",
        channels=True,
        frame=Frame(
            "<|message_model|>", ("<|content_thinking|>", "<|content_text|>"), "<|end_message|>", "<|content_thinking|>"
        ),
        answer_end="<|end_message|>",
    ),
    "<|channel>": ReasoningFormat("<|channel>thought", "<channel|>"),
    "<|open|>": ReasoningFormat("<|open|>think<|sep|>", "<|close|>think<|sep|>", _KIMI_ANSWER[0], _KIMI_ANSWER),
    "[THINK]": ReasoningFormat("[THINK]", "[/THINK]", kept_in_content=True),
    "<response></response>": ReasoningFormat("<think>", "</think>", wrappers=("<response>", "</response>")),
    "seed:think>": ReasoningFormat("<seed:think>", "</seed:think>"),
    "mm:think>": ReasoningFormat("<mm:think>", "</mm:think>"),
    "think>": ReasoningFormat("<think>", "</think>"),
}
THINK = REASONING_FORMATS["think>"]  # fine-tunes write it whatever their template has


def tool_format_of(template: str) -> ToolFormat | None:
    return next((each for each in TOOL_FORMATS.values() if all(sign in template for sign in each.signs)), None)


def reasoning_format_of(template: str) -> ReasoningFormat | None:
    return next((each for sign, each in REASONING_FORMATS.items() if sign in template), None)
