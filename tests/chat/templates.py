"""Real chat templates, each with the format of its tool calls."""

from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download

from stoker.checkpoint.folder_tokenizer import load_folder_tokenizer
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
}
NAMES = list(FORMATS)


@cache
def source_of(name):
    if "/" not in name:
        return template(name)
    folder = snapshot_download(name, allow_patterns=["config.json", "*token*.json", "*.jinja"])
    return load_folder_tokenizer(Path(folder)).chat_template
