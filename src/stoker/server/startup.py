"""From a config to a running server, so that a port in use fails before anything slow begins."""

import gc
import json
import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime

from stoker.config import ServerConfig
from stoker.server.http.listener import Listener
from stoker.system.interpreter import starting_up

_DISK_CACHE = 4 << 30


def serve(
    config: ServerConfig,
    *,
    progress: bool = False,
    instead: Callable[[ServerConfig, Listener], None] | None = None,
    on_listening: Callable[[str], None] | None = None,
) -> None:
    """`instead` serves on the listener, in place of models loaded here. `on_listening` takes the URL."""
    if config.log_format == "json":
        log_as_json()
        progress = False
    if config.node_rank:
        from stoker.llm.workers import run_workers

        run_workers(config)
        return
    with closing(Listener(config.host, config.port, on_listening)) as listener:
        if not listener.on_loopback and not config.api_key:
            logging.getLogger("stoker").warning("anyone who can reach %s may use it; see --api-key", listener.url)
        if instead:
            instead(config, listener)
            return
        if config.disk_cache is None and listener.on_loopback and not config.api_key:  # so the prompts are the user's
            config = replace(config, disk_cache=_DISK_CACHE)

        with starting_up():
            from stoker.server.pool import Pool
            from stoker.server.web import WebServer
            from stoker.system.memory import share_heaps

            share_heaps()
            # A full collection stops every stream, and most of what it would visit is modules. A model stays
            # collectable, so that it can be unloaded.
            gc.freeze()
            pool = Pool.open(config, progress=progress)
        with closing(pool):
            WebServer(pool, config, listener).serve_until_stopped()


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = dict(getattr(record, "fields", {}))
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields |= {"time": moment, "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields)


def log_as_json() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    for name in ("stoker", "uvicorn", "asyncio"):
        logging.getLogger(name).handlers = [handler]
