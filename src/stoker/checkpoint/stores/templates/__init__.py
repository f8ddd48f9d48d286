"""stoker's own chat templates, for models that have only one of Ollama's, in Go or built into it.

Turns, reasoning and calls are written as in each family's published template. Instructions are in our own words.
"""

import re
from pathlib import Path

# ruff: noqa: RUF001  (DeepSeek's markers have full-width bars)

_RENDERERS = {name: name for name in ("qwen3.5", "qwen3.8", "qwen3-coder", "glimmer", "lfm2", "deepseek3.1")} | {
    "gemma4-small": "gemma4",
    "gemma4-large": "gemma4-large",
    "glm-4.7": "glm4",
    "lfm2-thinking": "lfm2",
    "nemotron-3-nano": "nemotron3",
    "nemotron-3.5-nano": "nemotron3.5",
}
_LARGE_GEMMA = re.compile(r"[1-9]\d+(\.\d+)?B")  # its sizes of 12B and up
# By the texts that a Go template has, in the order in which they are tried.
_SIGNS = (
    ("gpt-oss", ("<|start|>", "<|channel|>")),
    ("deepseek-r1", ("<｜User｜>", "<｜Assistant｜>", "<think>")),
    ("deepseek3", ("<｜User｜>", "<｜Assistant｜>")),
    ("glm4.5", ("[gMASK]", "<arg_key>")),
    ("phi4", ("<|im_sep|>",)),
    ("phi4-mini", ("<|tool|>", "<|end|>")),
    ("phi", ("<|end|><|assistant|>",)),
    ("phi3", ("<|assistant|>", "<|end|>")),
    ("lfm2", ("<|im_start|>", "List of tools: ")),
    ("qwen3-coder", ("<|im_start|>", "<function=")),
    ("qwen3", ("<|im_start|>", "<think>")),
    ("chatml", ("<|im_start|>",)),
    ("gemma3", ("<start_of_turn>",)),
    ("llama3", ("<|start_header_id|>",)),
    ("llama4", ("<|header_start|>",)),
    ("granite4", ("<|start_of_role|>", "<tool_response>")),
    ("granite", ("<|start_of_role|>",)),
    ("mistral-small", ("[SYSTEM_PROMPT]", "[CALL_ID]")),
    ("ministral3", ("[SYSTEM_PROMPT]", "[ARGS]")),
    ("mistral-7", ("[SYSTEM_PROMPT]",)),
    ("llama2", ("[INST]", "<<SYS>>")),
    ("mistral-1", ("[INST] ",)),
    ("mistral-nemo", ("[INST]",)),
)
# Those that are made from others: a setting that says how, and the files.
_VARIANTS = {
    "deepseek3": ("unopened = true", "deepseek-r1"),
    "gemma4-large": ("large = true", "gemma4"),
    "glm4.5": ('lined = "</arg_key>\n"', "glm4"),  # which shows the format of its calls
    "mistral-small": ("with_ids = true", "ministral3"),
    "mistral-7": ("system_apart = true", "mistral-nemo"),
    "mistral-1": ("spaced = true", "mistral-nemo"),
    "nemotron3": ("", "xml-tools", "nemotron3"),
    "nemotron3.5": ("tight = true", "xml-tools", "nemotron3"),
    "phi3": ("lined = true", "phi"),
    "phi4-mini": ('tool_tags = ["<|tool|>", "<|/tool|>"]', "phi"),
    "qwen3-coder": ("", "xml-tools", "qwen3-coder"),
    "qwen3.5": ("", "xml-tools", "qwen3.5"),
    "qwen3.8": ("", "qwen3.8", "xml-tools", "qwen3.5"),
}


def template_for(go_template: str, renderer: str = "", size: str = "") -> str | None:
    """The Jinja source for the family that one of these shows, if it is known. `size` is such as "8.0B"."""
    if renderer == "gemma4":
        renderer += "-large" if _LARGE_GEMMA.fullmatch(size) else "-small"
    matches = (name for name, signs in _SIGNS if all(sign in go_template for sign in signs))
    family = _RENDERERS.get(renderer) or next(matches, None)
    if family is None:
        return None
    setting, *files = _VARIANTS.get(family, ("", family))
    source = "".join(Path(__file__).with_name(f"{file}.jinja").read_text("utf-8") for file in ("turns", *files))
    if "[THINK]" in go_template:  # a template's text tells how its model reasons
        source += "{#- It reasons between [THINK] and [/THINK]. #}"
    return f"{{%- set {setting} %}}\n{source}" if setting else source
