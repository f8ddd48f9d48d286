import logging
import os
import shlex
import shutil
import signal
from typing import Annotated
from urllib.parse import quote

import typer

from stoker.cli.agents import AGENTS, KEY_VARIABLE, Target
from stoker.cli.ctl import Key, Url
from stoker.cli.remote import DEFAULT_URL, Remote
from stoker.errors import ConfigError, StokerError

logger = logging.getLogger("stoker")

_ROOMY_CONTEXT = 32_768


def launch(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help=f"One of {', '.join(AGENTS)}.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGS]", help="For the agent.")] = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
    model: Annotated[str | None, typer.Option("--model", metavar="NAME", help="Default: the server's first.")] = None,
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
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the agent would inherit that
    try:
        os.execvpe(agent, command, os.environ | variables | {KEY_VARIABLE: key or "none"})
    except OSError as error:
        raise StokerError(f"cannot start {agent}: {error.strerror}") from None


def _target(server: Remote, model: str | None) -> Target:
    try:
        card = server.get(f"/v1/models/{quote(model)}") if model else server.get("/v1/models")["data"][0]
        return Target(server.url, card["id"], int(card["max_model_len"]))
    except (LookupError, TypeError):
        raise StokerError(f"{server.url} does not list its models as stoker does; see --url") from None
