"""`stoker fleet judge`, and its file of chats."""

import json

import pytest
from typer.testing import CliRunner

from stoker.cli.fleet import app
from stoker.errors import ConfigError
from stoker.fleet.arena.chat_file import read_chats
from stoker.fleet.chat_form import ChatForm, Line
from tests.fleet.front import HELLO, deployment, ok
from tests.fleet.rig import ADMIN_KEY, add_deployed


def messages(*turns):
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def saved(folder, *lines, encoding="utf-8"):
    (path := folder / "chats.jsonl").write_text("\r\n".join(each and json.dumps(each) for each in lines), encoding)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_both_forms_are_read_without_a_last_reply(tmp_path, encoding):
    parts = [{"type": "text", "text": "Two"}]
    chat = messages(("system", "A cook."), ("user", "One"), ("assistant", "Yes"), ("user", parts), ("assistant", "No"))
    assert read_chats(saved(tmp_path, HELLO, "", chat | {"id": 7}, encoding=encoding)) == [
        (1, ChatForm(chat_history=(Line("You", "Hello"),))),
        (3, ChatForm(memory="A cook.", chat_history=(Line("You", "One"), Line("Bot", "Yes"), Line("You", "Two")))),
    ]


def test_every_bad_line_is_named(tmp_path):
    lines = HELLO, {"prompt": "Hi"}, messages(("assistant", "Hi")), {"chat_history": [{"sender": "You"}]}
    with pytest.raises(ConfigError, match=r"line 2: give either.*line 3: .*none from the user; line 4: .*message"):
        read_chats(saved(tmp_path, *lines))


def test_each_chat_is_judged_and_a_run_that_stops_says_where(start, tmp_path):
    fleet, http = start()

    def judges(prompt):
        if "Last" in prompt and "Be fair" not in prompt:
            fleet.deployer.pop("bob_v1", None)
        return "A" if 'Reply A: "Ahoy' in prompt else "B"

    def run(*arguments):
        return CliRunner().invoke(
            app, ["judge", "judge_v1", str(file), "--url", http.url, "--admin-key", ADMIN_KEY, *arguments]
        )

    file, bob = (
        saved(tmp_path, HELLO, {"chat_history": []}, messages(("user", "Last")), HELLO),
        fleet.deployer["bob_v1"],
    )
    with deployment("judge_v1", judges) as judge:
        add_deployed(fleet, "judge", judge.url)
        stopped = run()
        assert stopped.stdout == "line 1: ann_v1 beat bob_v1\nline 3: ann_v1 beat bob_v1\n"
        assert "line 2: give at least one" in stopped.stderr and "--first-line 4" in stopped.stderr
        assert "1 down" in str(stopped.exception)
        fleet.deployer["bob_v1"] = bob
        rest = run("--first-line", "4", "--pair", "bob_v1", "ann_v1", "--criterion", "Be fair.", "--json")
        assert (rest.exit_code, json.loads(rest.stdout)["winner"]) == (0, "b") and "Be fair." in judge.prompts[-1]
        assert ok(http.get("/leaderboard?source=model"))["num_battles"] == 3
        whole = run("--criterion", "Be fair.")
        assert "model-labelled" in whole.stdout and str(whole.exception).startswith("1 of 4 chats were refused")
        assert "two different" in str(run("--pair", "ann_v1", "ann_v1").exception)
