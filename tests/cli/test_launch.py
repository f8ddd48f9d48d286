import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.cli.agent_session import ANSWER, SECRET
from tests.isolation import ISOLATED, require_isolation
from tests.scripted import scripted, tokenizer_for
from tests.server.harness import NAME
from tests.support import ROOT


@pytest.fixture(scope="module")
def url():
    with scripted(small=True, context=40_000) as bot, bot.serving(api_key="Zkey") as served:
        yield served.url


@pytest.fixture
def launch(url, tmp_path):
    """With a stand-in for Codex that prints its key and its arguments."""
    stand_in = tmp_path / "codex"
    stand_in.write_text('#!/bin/sh\nprintf "%s\\n" "$STOKER_API_KEY" "$@"\nexit 7\n')
    stand_in.chmod(0o755)
    variables = os.environ | {"PATH": str(tmp_path), "STOKER_URL": url, "STOKER_API_KEY": "Zkey"}
    command = [sys.executable, "-m", "stoker", "launch"]
    return lambda *arguments: subprocess.run([*command, *arguments], env=variables, capture_output=True, text=True)


def test_the_agent_gets_the_server_and_its_own_arguments_and_gives_its_status(launch, url):
    done = launch("codex", "--", "exec", "--model", "a b")
    key, *arguments = done.stdout.splitlines()
    assert (done.returncode, key, arguments[-3:]) == (7, "Zkey", ["exec", "--model", "a b"])
    settings = tomllib.loads("\n".join(each.removeprefix("--config=") for each in arguments[:-3]))
    assert (settings["model"], settings["model_context_window"]) == (NAME, 40_000)
    assert settings["model_providers"]["stoker"]["base_url"] == f"{url}/v1"


@pytest.mark.parametrize("agent", ["claude", "opencode"])
def test_a_dry_run_prints_the_command_without_the_key(launch, url, agent):
    shown = launch(agent, "--dry-run").stdout
    assert url in shown and NAME in shown and "Zkey" not in shown


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["vim"], "one of claude"), (["claude"], "npm install"), (["codex", "--model", "other"], f"server has '{NAME}'")],
)
def test_a_mistake_is_named(launch, arguments, cause):
    done = launch(*arguments)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["claude", "codex", "opencode"])
def test_a_real_agent_uses_a_tool_with_a_warm_cache(agent, tmp_path):
    if not shutil.which(agent):
        pytest.skip(f"needs {agent} on PATH")
    require_isolation()
    command = [*ISOLATED, sys.executable, "-m", "tests.cli.agent_session", agent, tmp_path]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    tokenizer_for(None)  # downloaded while there is a network
    report = json.loads(subprocess.run(command, cwd=ROOT, env=offline, stdout=subprocess.PIPE, check=True).stdout)
    print(agent, report["prompt_tokens"], "prompt tokens;", report["cached_tokens"], "cached")
    assert (report["status"], report["output"].strip(), report["config_kept"]) == (0, ANSWER, True), report
    assert SECRET in report["last_turn"] and "Zthought" in report["last_turn"]
    first, _ = report["prompt_tokens"]
    assert report["cached_tokens"] >= 0.95 * first
