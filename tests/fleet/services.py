"""A real PostgreSQL and a real S3 server, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

BUCKET = "models"
_KEY, _SECRET = "test-key", "test-secret"


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_for(condition, what="the condition", seconds=300):
    """Its value, once that is true. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return value


@contextmanager
def postgresql():
    """Yields the server's URL, with no database."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        pytest.skip("needs PostgreSQL")
    [port], user = free_ports(1), "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [Path(initdb).with_name(program), "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "--auth=trust", "--username=fleet", "--encoding=UTF8", "--no-sync")
        run("pg_ctl", "--log", f"{folder}/log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}", "start")
        try:
            yield f"postgresql://fleet@127.0.0.1:{port}"
        finally:
            run("pg_ctl", "--mode=immediate", "stop")


@contextmanager
def seaweedfs(folder):
    """Yields the variables that a client needs. With explicit credentials, none looks for a metadata service."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's weed on PATH")
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    identity = {"name": "fleet", "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += [f"-dir={folder}", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256"]
    command += ["-volume.max=64", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-master.peers=none"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    endpoint, filer = (f"http://127.0.0.1:{ports[f'{part}.port']}" for part in ("s3", "filer"))

    def ready():
        assert server.poll() is None, (folder / "log").read_text()[-2000:]
        with suppress(httpx.TransportError):
            made = httpx.post(f"{filer}/buckets/{BUCKET}/made", files={"file": b"."}, trust_env=False)
            return made.is_success and httpx.get(f"{endpoint}/healthz", trust_env=False).is_success

    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            wait_for(ready, "SeaweedFS")
            yield {
                "AWS_ENDPOINT_URL": endpoint,
                "AWS_ACCESS_KEY_ID": _KEY,
                "AWS_SECRET_ACCESS_KEY": _SECRET,
                "AWS_REGION": "us-east-1",
            }
        finally:
            server.kill()
