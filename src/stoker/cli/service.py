"""`stoker service`: a systemd unit that keeps a server running for this user."""

import json
import os
import sys
from typing import Annotated

import typer

from stoker.cli.options import GroupedCommand, with_settings
from stoker.config import ServerConfig
from stoker.errors import ConfigError

# Those that say where the library is. A key or a token does not belong in a file that others may read.
_CARRIED = ("HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT", "OLLAMA_MODELS", "XDG_CACHE_HOME", "XDG_DATA_HOME")
_SECRETS = ("--api-key", "--hf-token")
_UNIT = """\
[Unit]
Description=stoker, a server for open language models

[Service]
Type=exec
ExecStart={command}
WorkingDirectory={folder}
{variables}EnvironmentFile=-%E/stoker/environment
Restart=on-failure
RestartSec=5
# Only the server gets SIGTERM, so that its children last until its requests have finished.
KillMode=mixed
TimeoutStopSec=20
NoNewPrivileges=yes

[Install]
WantedBy=default.target
"""


def service(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="Those of `stoker serve`.")] = None,
) -> None:
    """Print a systemd user unit that runs `stoker serve` from this folder."""
    for word in arguments or ():
        if (flag := word.partition("=")[0]) in _SECRETS:
            variable = f"STOKER_{flag[2:].replace('-', '_').upper()}"
            raise ConfigError(f"others could read {flag} in a unit; put {variable}=... in ~/.config/stoker/environment")
    _check(arguments or [])
    # With -P, nothing is imported from the working folder.
    words = (_quoted(word).replace("$", "$$") for word in ("-P", "-m", "stoker", "serve", *(arguments or ())))
    variables = (f"Environment={_quoted(f'{name}={os.environ[name]}')}\n" for name in _CARRIED if name in os.environ)
    if not (folder := os.getcwd()).isprintable() or folder.endswith((" ", "\\")):
        raise ConfigError(f"a unit cannot name the folder {folder!r}; run this in another")
    command = " ".join([_quoted(sys.executable), *words])
    print(_UNIT.format(command=command, folder=folder.replace("%", "%%"), variables="".join(variables)), end="")


def _check(arguments: list[str]) -> None:
    """As `stoker serve` would, since systemd would restart a server with a bad flag for ever."""

    def settle(configs: list[ServerConfig]) -> None:
        pass

    parser = typer.Typer(rich_markup_mode=None, add_completion=False)
    parser.command(cls=GroupedCommand)(with_settings(settle))
    typer.main.get_command(parser).main(arguments, "stoker serve", standalone_mode=False)


def _quoted(word: str) -> str:
    """JSON's escapes are systemd's too."""
    return json.dumps(word, ensure_ascii=False).replace("%", "%%")
