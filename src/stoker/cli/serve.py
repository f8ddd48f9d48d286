import sys

from stoker.cli.options import with_settings
from stoker.config import ServerConfig


@with_settings
def serve(config: ServerConfig) -> None:
    """Serve a model over OpenAI's HTTP API."""
    from stoker.server import startup

    startup.serve(config, progress=sys.stderr.isatty())
