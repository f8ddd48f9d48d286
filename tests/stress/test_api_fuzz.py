"""schemathesis against a server of our own. FUZZ_EXAMPLES and FUZZ_SEED make a longer or another run."""

import json
import os
import shutil
import subprocess

import pytest

from tests.stress.api_schema import openapi
from tests.stress.rig import ask, tiny_server


@pytest.mark.slow
def test_no_request_gives_a_5xx(tmp_path):
    if not (program := shutil.which("schemathesis")):
        pytest.skip("needs schemathesis on PATH")
    (tmp_path / "api.json").write_text(json.dumps(openapi()))
    options = [f"--max-examples={os.environ.get('FUZZ_EXAMPLES', 40)}", f"--seed={os.environ.get('FUZZ_SEED', 0)}"]
    options += ["--checks=not_a_server_error", "--phases=fuzzing", "--suppress-health-check=all", "--no-shrink"]
    options += ["--request-timeout=120", "--generation-database=none"]
    with tiny_server(tmp_path, "--max-model-len=768", "--kv-cache-memory=64MiB") as (address, _):
        subprocess.run([program, "run", "api.json", f"--url=http://{address}", *options], cwd=tmp_path, check=True)
        stats = ask(address, "/v1/stats")[1]
    assert not stats["failures"] and stats["models"][0]["generated_tokens"]
