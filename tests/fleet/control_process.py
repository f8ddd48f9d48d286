"""`stoker fleet serve` as a user starts it, with settings small enough for tests."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import httpx
import psutil
from obstore.store import from_url
from typer.testing import CliRunner

from stoker.cli import fleet as commands
from tests.fleet.rig import ADMIN, ADMIN_KEY
from tests.fleet.services import free_ports, wait_for

SMALL = {
    "quality_tokens": 64,
    "stress_requests": 2,
    "profile_batch_size": 2,
    "profile_requests": 1,
    "safety_samples": 3,
}
BRIEF = {"max_input_tokens": 128, "max_output_tokens": 4, "best_of": 2}
STAGES = ["validate", "quantize", "store", "deploy", "stress_check", "profile", "safety"]


class ControlProcess:
    """It works in `folder`, by which its children are told from any other fleet's."""

    def __init__(self, folder, program=("-m", "stoker"), **settings):
        [port] = free_ports(1)
        self.folder, self.home, self.url = folder, folder / "home", f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, headers=ADMIN, timeout=300, trust_env=False)
        (folder / "serve.toml").write_text("threads = 1")
        self._program = program
        self._settings = {"home": self.home, "port": port, "serve_config": "serve.toml"} | SMALL | settings

    def __enter__(self):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in self._settings.items()]
        with (self.folder / "output").open("a") as output:
            self.process = subprocess.Popen(
                [sys.executable, *self._program, "fleet", "serve", *flags],
                cwd=self.folder,
                env=os.environ | {"STOKER_ADMIN_KEY": ADMIN_KEY},
                stderr=output,
            )
        wait_for(self._healthy, "the fleet")
        return self

    def __exit__(self, *error):
        self.process.terminate()
        self.process.wait()

    def kill_and_restart(self):
        self.process.kill()
        self.process.wait()
        self.__enter__()

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def command(self, *arguments):
        result = CliRunner().invoke(
            commands.app, [*map(str, arguments), "--url", self.url], env={"STOKER_ADMIN_KEY": ADMIN_KEY}
        )
        if result.exception:
            raise result.exception
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    def submit(self, model, name, headers=None, **fields):
        body = {"model_repo": str(model), "model_name": name, "generation_params": BRIEF} | fields
        response = self.http.post("/models/submit", json=body, headers=headers)
        assert response.is_success, response.text
        return response.json()["submission_id"]

    def record(self, name):
        return self.http.get(f"/models/{name}").json()

    def log(self, name):
        return "\n".join(line["text"] for line in self.http.get(f"/models/{name}/logs").json()["lines"])

    def settled(self, name):
        return wait_for(lambda: (record := self.record(name))["task"] is None and record, name)

    def deployed(self, name):
        record = self.settled(name)
        assert record["status"] == "deployed", f"{self.log(name)}\n{self.output}"
        return record

    def chat(self, name, **fields):
        body = {"model": name, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "temperature": 0}
        return self.http.post("/v1/chat/completions", json=body | fields)

    def processes(self, name=None):
        """Whoever their parent now is."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                line = process.cmdline()
                if (
                    "stoker.fleet.children:_work" in line
                    and name in (None, line[-1])
                    and process.cwd() == str(self.folder)
                ):
                    found.append(process)
        return found

    def stored(self, name):
        """Every file of a submission: in the artifact store, and among the work and copies."""
        keys = [str(each) for each in self.home.glob(f"*/{name}*/**/*") if each.is_file()]
        if bucket := self._settings.get("artifacts"):
            keys += [each["path"] for each in from_url(bucket, client_options={"allow_http": True}).list().collect()]
        return [key for key in keys if name in key]

    def _healthy(self):
        assert self.process.poll() is None, self.output
        with suppress(httpx.TransportError):
            return self.http.get("/health").is_success
