"""A coding agent reads a file for a scripted model. Run only in a network namespace of its own:

unshare --map-root-user --net python -m tests.cli.agent_session AGENT FOLDER
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.isolation import raise_loopback
from tests.scripted import scripted
from tests.server.blocks.wire import KEEPS_THOUGHTS

SECRET, ANSWER, KEY = "Zmarmalade", "Zfinished", "dummy-key"
ELSEWHERE = "http://127.0.0.1:9"  # nothing listens there, in this namespace
# Each points the agent at another server, as a user's own file may.
CONFIGS = {
    "claude": (
        ".claude/settings.json",
        json.dumps({"model": "other", "env": {"ANTHROPIC_BASE_URL": ELSEWHERE, "ANTHROPIC_AUTH_TOKEN": "other"}}),
    ),
    "codex": (
        ".codex/config.toml",
        f'model = "other"\nmodel_provider = "mine"\n[model_providers.mine]\nname = "mine"\nbase_url = "{ELSEWHERE}"\n',
    ),
    "opencode": (".config/opencode/opencode.json", json.dumps({"$schema": "none", "model": "other/other"})),
}
ARGUMENTS = {"claude": ["-p"], "codex": ["exec", "--skip-git-repo-check"], "opencode": ["run", "--title", "Note"]}


def main(agent, folder):
    raise_loopback()
    home, project = folder / "home", folder / "project"
    config, note = home / CONFIGS[agent][0], project / "note.txt"
    for path, text in ((config, CONFIGS[agent][1]), (note, SECRET)):
        path.parent.mkdir(parents=True)
        path.write_text(text)
    call = {
        "claude": ("Read", {"file_path": str(note)}),
        "codex": ("exec_command", {"cmd": "cat note.txt", "login": False}),
        "opencode": ("read", {"filePath": str(note)}),
    }[agent]

    def respond(prompt):
        return ANSWER if "Zthought" in prompt or SECRET in prompt else "<think>Zthought</think>" + bot.calls(call)

    with scripted(KEEPS_THOUGHTS, respond=respond) as bot, bot.serving(api_key=KEY) as served:
        kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        launch = [sys.executable, "-m", "stoker", "launch", agent, "--url", served.url, "--api-key", KEY]
        done = subprocess.run(
            [*launch, "--", *ARGUMENTS[agent], "What does note.txt say?"],
            cwd=project,
            env=kept | {"HOME": str(home)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            timeout=150,
        )
        (model,) = served.http.get("/v1/stats", headers={"x-api-key": KEY}).json()["models"]
    report = {
        "status": done.returncode,
        "output": done.stdout,
        "prompt_tokens": [len(each.prompt) for each in bot.requests],
        "cached_tokens": model["cached_tokens"],
        "last_turn": bot.prompts[-1].partition("What does note.txt say?")[2] if bot.prompts else "",
        "config_kept": config.read_text() == CONFIGS[agent][1],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
