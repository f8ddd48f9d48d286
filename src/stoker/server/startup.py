"""From a config to a running server, in the order that gets there soonest."""

import logging
import threading
from contextlib import closing
from importlib import import_module

from stoker.config import ServerConfig
from stoker.server.listener import Listener


def serve(config: ServerConfig, *, progress: bool = False) -> None:
    with closing(Listener(config.host, config.port)) as listener:
        if not listener.on_loopback and not config.api_key:
            logging.getLogger("stoker").warning("anyone who can reach %s may use it; see --api-key", listener.url)

        from stoker.runtime.model import Model

        # FastAPI is slow to import, and loading a model mostly leaves the GIL free.
        importer = threading.Thread(target=import_module, args=["stoker.server.web"])
        importer.start()
        model = Model.load(config, progress=progress)
        with closing(model.engine):
            importer.join()
            from stoker.server.web import WebServer

            WebServer(model, config, listener).serve_until_stopped()
