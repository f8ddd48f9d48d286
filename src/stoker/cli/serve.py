import sys
from dataclasses import replace

from stoker.cli.options import with_settings
from stoker.config import ServerConfig


@with_settings
def serve(configs: list[ServerConfig]) -> None:
    """Serve models over HTTP. The first is loaded at once, and the others when they are asked for."""
    from stoker.server import startup

    first, *others = configs
    config = replace(first, extra_model=(*(each.model for each in others), *first.extra_model))
    if config.uses_ray:
        from stoker.fleet.ray.startup import serve_replicas

        startup.serve(config, instead=serve_replicas)
    else:
        startup.serve(config, progress=sys.stderr.isatty())
