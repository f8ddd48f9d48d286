"""An inference engine and server for open language models."""

from importlib import import_module
from typing import TYPE_CHECKING

from stoker.errors import ConfigError, EngineError, InvalidReplyError, ModelError, RequestError, StokerError

if TYPE_CHECKING:
    from stoker.api import LLM
    from stoker.engine.request import Delta, Logprob, SamplingParams, ToolCall
    from stoker.llm.results import Choice, Completion
    from stoker.llm.scoring import Classification, Relevance

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "Choice",
    "Classification",
    "Completion",
    "ConfigError",
    "Delta",
    "EngineError",
    "InvalidReplyError",
    "Logprob",
    "ModelError",
    "Relevance",
    "RequestError",
    "SamplingParams",
    "StokerError",
    "ToolCall",
]

# Imported on first use, so that `import stoker` and `stoker --help` do not wait for numpy and the kernels.
_LAZY = {
    "LLM": "stoker.api",
    "Choice": "stoker.llm.results",
    "Classification": "stoker.llm.scoring",
    "Completion": "stoker.llm.results",
    "Delta": "stoker.engine.request",
    "Logprob": "stoker.engine.request",
    "Relevance": "stoker.llm.scoring",
    "SamplingParams": "stoker.engine.request",
    "ToolCall": "stoker.engine.request",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
