"""Run as a program: does one job for the control process, and dies with it.

The order is the first line of stdin. The outcome is a line of JSON that starts with a record separator.
"""

import json
import logging
import os
import signal
import sys
import threading
from typing import Any

from stoker.errors import StokerError


def main(job: str) -> None:
    order = sys.stdin.buffer.readline()
    threading.Thread(target=_die_with_parent, daemon=True).start()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("stoker").setLevel(logging.INFO)
    try:
        outcome = {"result": _run(job, json.loads(order))}
    except StokerError as error:
        outcome = {"error": str(error).encode(errors="replace").decode()}
    print(f"\n\x1e{json.dumps(outcome)}", flush=True)


def _die_with_parent() -> None:
    """Only the parent has the pipe's other end. This process leads a group, which holds whatever it has started."""
    while os.read(0, 1):
        pass
    os.killpg(os.getpid(), signal.SIGKILL)


def _run(job: str, order: dict[str, Any]) -> Any:
    if job == "serve":
        from stoker.config import ServerConfig
        from stoker.server.startup import serve

        settings: dict[str, Any] = {name: tuple(each) if type(each) is list else each for name, each in order.items()}
        return serve(ServerConfig(**settings))
    import msgspec

    from stoker.fleet.pipeline import preparing

    return msgspec.to_builtins(preparing.validate(**order) if job == "validate" else preparing.quantize(**order))


if __name__ == "__main__":
    main(sys.argv[1])
