"""`stoker launch`: points a coding agent at a server for one run."""

import json
import logging
import os
import shlex
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, NamedTuple
from urllib.parse import quote

import typer

from stoker.cli.ctl import Key, Url
from stoker.cli.remote import DEFAULT_URL, Remote
from stoker.errors import ConfigError, StokerError

KEY_VARIABLE = "STOKER_API_KEY"
_PATIENCE_MS = str(3_600_000)  # a CPU may take many minutes over an agent's first prompt
_CLAUDE_MODELS = ("MODEL", "SMALL_FAST_MODEL", *(f"DEFAULT_{x}_MODEL" for x in ("FABLE", "OPUS", "SONNET", "HAIKU")))
_CLAUDE_CLOUDS = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "GATEWAY", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD")
_CLAUDE_TIMEOUTS = ("API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS", "CLAUDE_ASYNC_AGENT_STALL_TIMEOUT_MS")
logger = logging.getLogger("stoker")
_ROOMY_CONTEXT = 32_768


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


def launch(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help=f"One of {', '.join(AGENTS)}.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGS]", help="For the agent.")] = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="NAME", help="The model that the agent uses. Default: the server's first."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the command, and do not run it.")] = False,
) -> None:
    """Start a coding agent against a running server. The agent's own configuration is not changed."""
    if agent not in AGENTS:
        raise ConfigError(f"AGENT must be one of {', '.join(AGENTS)}, not {agent!r}")
    if not (dry_run or shutil.which(agent)):
        raise ConfigError(f"{agent} is not on PATH; install it with `npm install -g {AGENTS[agent].package}`")
    target = _target(Remote(url, key), model)
    if target.context < _ROOMY_CONTEXT:
        logger.warning(
            "%s has a context of %d tokens, which an agent's own prompt may fill", target.model, target.context
        )
    own, variables = AGENTS[agent].invocation(target)
    command = [agent, *own, *(arguments or ())]
    if dry_run:
        if key:
            logger.info("The key is not printed: the command takes it from %s", KEY_VARIABLE)
        settings = (f"{name}={shlex.quote(value)}" for name, value in variables.items())
        print(f'{KEY_VARIABLE}="${{{KEY_VARIABLE}:-none}}"', *settings, shlex.join(command))
        return
    from stoker.system.children import become

    try:
        become(command, os.environ | variables | {KEY_VARIABLE: key or "none"})
    except OSError as error:
        raise StokerError(f"cannot start {agent}: {error.strerror}") from None


def _target(server: Remote, model: str | None) -> Target:
    if not model and (stats := server.library_stats()):
        names = ", ".join(each["name"] for each in stats["models"] if each["generates"])
        raise ConfigError(f"the server has no first model, so choose one with --model: {names or 'it has none'}")
    try:
        card = server.get(f"/v1/models/{quote(model)}") if model else server.get("/v1/models")["data"][0]
        return Target(server.url, card["id"], int(card["max_model_len"]))
    except (LookupError, TypeError):
        raise StokerError(f"{server.url} does not list its models as stoker does; see --url") from None
