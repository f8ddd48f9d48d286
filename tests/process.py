"""`stoker serve` as a user starts it."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx


@contextmanager
def serving(model, *flags, python=sys.executable, launcher=()):
    """Yields the URL and the process. `launcher` is a command that becomes the one that follows it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [*launcher, python, "-m", "stoker", "serve", str(model), "--port", str(port), *flags]
    with subprocess.Popen(command) as process:
        try:
            while not _healthy(url):
                assert process.poll() is None, "the server ended before it was ready"
                time.sleep(0.1)
            yield url, process
        finally:
            process.terminate()


def _healthy(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").is_success


def memory(process, field):
    """Bytes, for VmRSS (now) or VmHWM (the peak)."""
    return int(Path(f"/proc/{process.pid}/status").read_text().split(f"{field}:")[1].split()[0]) * 1024
