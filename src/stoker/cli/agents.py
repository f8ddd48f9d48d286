"""How each coding agent is pointed at a server for one run, by arguments and variables alone."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

KEY_VARIABLE = "STOKER_API_KEY"
_PATIENCE_MS = str(3_600_000)  # a CPU may take many minutes over an agent's first prompt
_CLAUDE_MODELS = ("MODEL", "SMALL_FAST_MODEL", *(f"DEFAULT_{x}_MODEL" for x in ("FABLE", "OPUS", "SONNET", "HAIKU")))
_CLAUDE_CLOUDS = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "GATEWAY", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD")
_CLAUDE_TIMEOUTS = ("API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS", "CLAUDE_ASYNC_AGENT_STALL_TIMEOUT_MS")


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    context: int

    @property
    def reply_tokens(self) -> int:
        """Agents keep this much of the context free."""
        return min(32_000, self.context // 4)


class Invocation(NamedTuple):
    """The key is in neither: other users can read a command line. The agent finds it in `KEY_VARIABLE`."""

    arguments: list[str]
    variables: dict[str, str]


class Agent(NamedTuple):
    package: str
    invocation: Callable[[Target], Invocation]


def _claude(target: Target) -> Invocation:
    variables = {
        "ANTHROPIC_BASE_URL": target.url,
        # Blank, so that the user's own credentials are not sent to this server, nor requests to their cloud.
        "ANTHROPIC_API_KEY": "",
        "ANTHROPIC_AUTH_TOKEN": "",
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in _CLAUDE_CLOUDS},
        **{f"ANTHROPIC_{role}": target.model for role in _CLAUDE_MODELS},
        "CLAUDE_CODE_SUBAGENT_MODEL": target.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.reply_tokens),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        **dict.fromkeys(_CLAUDE_TIMEOUTS, _PATIENCE_MS),
    }
    # The user's settings file outranks the environment, and --settings outranks the file.
    settings = {"env": variables, "apiKeyHelper": f"printenv {KEY_VARIABLE}"}
    return Invocation(["--settings", json.dumps(settings)], variables)


def _codex(target: Target) -> Invocation:
    provider = {
        "name": "stoker",
        "base_url": f"{target.url}/v1",
        "wire_api": "responses",
        "env_key": KEY_VARIABLE,
    }
    settings = {
        "model_provider": "stoker",
        **{f"model_providers.stoker.{name}": value for name, value in provider.items()},
        "model": target.model,
        "model_context_window": target.context,
        "web_search": "disabled",
    }
    # JSON's strings and numbers are TOML's too.
    return Invocation([f"--config={name}={json.dumps(x, ensure_ascii=False)}" for name, x in settings.items()], {})


def _opencode(target: Target) -> Invocation:
    limit = {"context": target.context, "output": target.reply_tokens}
    provider = {
        "name": "stoker",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}", "timeout": False},
        "models": {target.model: {"name": target.model, "tool_call": True, "limit": limit}},
    }
    model = f"stoker/{target.model}"
    settings = {"provider": {"stoker": provider}, "model": model, "small_model": model}
    return Invocation([], {"OPENCODE_CONFIG_CONTENT": json.dumps(settings)})


AGENTS = {
    "claude": Agent("@anthropic-ai/claude-code", _claude),
    "codex": Agent("@openai/codex", _codex),
    "opencode": Agent("opencode-ai", _opencode),
}
