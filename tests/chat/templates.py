"""Real chat templates and some of our own, each with the format of its tool calls."""

from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download

from stoker.chat.formats.table import REASONING_FORMATS
from stoker.checkpoint.folder_tokenizer import load_folder_tokenizer
from stoker.checkpoint.stores.templates import template_for
from tests.scripted import template
from tests.support import GRANITE, SMOL

FORMATS = {
    SMOL: "hermes",
    GRANITE: "granite",
    "GLM-4.6": "glm-4.5",
    "GLM-4.7-Flash": "glm-4.7",
    "HuggingFaceTB-SmolLM3-3B": "hermes",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral",
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen3-Coder": "qwen-xml",
    "Qwen3.5-4B": "qwen-xml",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "hermes",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "hermes",
    "deepseek-ai-DeepSeek-V3.1": "deepseek-v3.1",
    "deepseek-ai-DeepSeek-V4": "deepseek-v4",
    "google-gemma-2-2b-it": "hermes",
    "google-gemma-4-31B-it": "gemma-4",
    "ibm-granite-granite-3.3-2B-Instruct": "granite",
    "meta-llama-Llama-3.1-8B-Instruct": "llama-3",
    "meta-llama-Llama-3.2-3B-Instruct": "llama-3",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral-nemo",
    "openai-gpt-oss-120b": "gpt-oss",
    "DeepSeek-V3-0324": "deepseek-v3",
    "gemma4_31b_chat_template": "gemma-4",
    "gemma4_e2b_chat_template": "gemma-4",
    "glimmer_chat_template": "glimmer",
    "ibm-granite-granite-4.0": "hermes",
    "Inkling": "inkling",
    "Inkling2": "inkling",
    "LFM2-8B-A1B": "lfm2",
    "LFM2.5-8B-A1B": "lfm2",
    "LFM2.5-Instruct": "lfm2",
    "microsoft-Phi-4-mini-instruct": "phi-4-mini",
    "MiniMax-M2": "minimax-m2",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "qwen-xml",
    "NVIDIA-Nemotron-Nano-v2": "nemotron-nano-2",
    "nemotron35_chat_template": "qwen-xml",
    "qwen38_chat_template": "qwen-xml",
    "own:gemma4": "gemma-4",
    "own:glimmer": "glimmer",
    "own:lfm2": "lfm2",
    "own:<|tool|><|end|>": "phi-4-mini",
    "own:inkling": "inkling",
}
# Inkling 2's turns, without its effort. It has no generation prompt.
_INKLING = """
{%- macro block(role, kind, text) %}<|message_{{ role }}|>{{ kind }}{{ text }}<|end_message|>{% endmacro %}
{{- block("system", "tool_declare<|content_xml|>", tools | tojson) if tools }}
{%- for m in messages %}
  {%- set role = "model" if m.role == "assistant" else m.role %}
  {{- block(role, "<|content_thinking|>", m.reasoning_content) if m.reasoning_content }}
  {{- block(role, m.name ~ "<|content_text|>", m.content) if m.content }}
  {%- for call in m.tool_calls | map(attribute="function") %}
    {{- block(role, call.name ~ "<|content_invoke_tool_json|>", {"name": call.name, "args": call.arguments} | tojson) }}
  {%- endfor %}
  {{- "<|content_model_end_sampling|>" if role == "model" }}
{%- endfor %}
{#- <|message_model|> <|message_user|> <|message_system|> <|message_tool|> #}""".lstrip()
_MESSAGES = {"gpt-oss": "<|channel|>", "glimmer": " to=self", "inkling": "<|content_thinking|>"}
NAMES = list(FORMATS)


@cache
def source_of(name):
    if name.startswith("own:"):
        return _INKLING if name == "own:inkling" else template_for(name[4:], name[4:])
    if "/" not in name:
        return template(name)
    folder = snapshot_download(name, allow_patterns=["config.json", "*token*.json", "*.jinja"])
    return load_folder_tokenizer(Path(folder)).chat_template


def messages_of(form):
    """The format of reasoning that goes with a format whose calls are messages."""
    return REASONING_FORMATS.get(_MESSAGES.get(form))
