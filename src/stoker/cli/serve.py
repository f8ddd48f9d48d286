import sys
from dataclasses import replace

from stoker.cli.options import with_settings
from stoker.config import ServerConfig
from stoker.config.server import split_name
from stoker.errors import ConfigError


@with_settings
def serve(configs: list[ServerConfig]) -> None:
    """Serve models over HTTP. A MODEL may be NAME=PATH. With none, serve the library, loading on demand."""
    from stoker.server import startup

    first, *others = configs
    name, source = split_name(first.model)
    if name != source:
        if first.served_model_name not in (None, name):
            raise ConfigError(f"the first model has two names: {name} and {first.served_model_name}")
        first = replace(first, model=source, served_model_name=name)
    config = replace(first, extra_model=(*(each.model for each in others), *first.extra_model))
    if config.uses_ray:
        from stoker.fleet.ray.startup import serve_replicas

        startup.serve(config, instead=serve_replicas)
    else:
        startup.serve(config, progress=sys.stderr.isatty())
