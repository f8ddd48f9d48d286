"""A server with a small random hybrid and an adapter. Its steps cost little, so the rest is worked hard."""

import json
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from tests.lora import save_adapter
from tests.models.families import HYBRID
from tests.process import serving
from tests.tiny import save_tiny

BASE, ADAPTER = "base", "tuned"
QUIET = "--offline", "--threads=1", "--no-log-requests"
PATIENCE = 120  # seconds of silence, after which a request counts as hung


def save_hybrid(folder):
    """Returns the arguments that serve it."""
    save_adapter(folder / ADAPTER, save_tiny(folder / BASE, "qwen3_5_text", **HYBRID))
    return folder / BASE, f"--served-model-name={BASE}", f"--lora={ADAPTER}={folder / ADAPTER}"


@contextmanager
def tiny_server(folder, *flags):
    """Yields the address and the process."""
    with serving(*save_hybrid(folder), *QUIET, *flags) as (url, process):
        yield url.removeprefix("http://"), process


@contextmanager
def sent(address, path, body=None):
    """The connection, with the request on its way."""
    with closing(HTTPConnection(address, timeout=PATIENCE)) as connection:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data)
        yield connection


def ask(address, path, body=None):
    """The status and the parsed answer."""
    with sent(address, path, body) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)
