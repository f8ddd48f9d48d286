"""stoker's own chat templates, for models that have only one of Ollama's, in Go or built into it.

Turns, reasoning and calls are written as in each family's published template. Instructions are in our own words.
"""

from pathlib import Path

# ruff: noqa: RUF001  (DeepSeek's markers have full-width bars)

_RENDERERS = {"qwen3.5": "qwen3.5", "qwen3.8": "qwen3.5", "qwen3-coder": "qwen3-coder"}
# By the texts that a Go template has, in the order in which they are tried.
_SIGNS = (
    ("gpt-oss", ("<|start|>", "<|channel|>")),
    ("deepseek-r1", ("<｜User｜>", "<｜Assistant｜>")),
    ("qwen3-coder", ("<|im_start|>", "<function=")),
    ("qwen3", ("<|im_start|>", "<think>")),
    ("chatml", ("<|im_start|>",)),
    ("gemma3", ("<start_of_turn>",)),
    ("llama3", ("<|start_header_id|>",)),
    ("llama4", ("<|header_start|>",)),
    ("granite", ("<|start_of_role|>",)),
    ("mistral-small", ("[SYSTEM_PROMPT]", "[CALL_ID]")),
    ("ministral3", ("[SYSTEM_PROMPT]", "[ARGS]")),
    ("mistral-7", ("[SYSTEM_PROMPT]",)),
    ("llama2", ("[INST]", "<<SYS>>")),
    ("mistral-1", ("[INST] ",)),
    ("mistral-nemo", ("[INST]",)),
)
# Those that differ little from another: its file, and the variable that says how.
_VARIANTS = {
    "mistral-small": ("ministral3", "with_ids"),
    "mistral-7": ("mistral-nemo", "system_apart"),
    "mistral-1": ("mistral-nemo", "spaced"),
}


def template_for(go_template: str, renderer: str = "") -> str | None:
    """The Jinja source for the family that one of these shows, if it is known."""
    matches = (name for name, signs in _SIGNS if all(sign in go_template for sign in signs))
    family = _RENDERERS.get(renderer) or next(matches, None)
    if family is None:
        return None
    file, variable = _VARIANTS.get(family, (family, None))
    source = Path(__file__).with_name(f"{file}.jinja").read_text("utf-8")
    if "[THINK]" in go_template:  # a template's text tells how its model reasons
        source += "{#- It reasons between [THINK] and [/THINK]. #}"
    return f"{{%- set {variable} = true %}}\n{source}" if variable else source
