"""Two submissions of a real model, from submission to teardown, by the commands and the page."""

import csv
import json

import pytest
from playwright.sync_api import expect

from tests.fleet.arena.test_views import say
from tests.fleet.chaiverse import RECORD
from tests.fleet.control_process import ControlProcess
from tests.server.page.browsing import browser, opened  # noqa: F401
from tests.support import SMOL

pytestmark = pytest.mark.slow

BRIEF = ["--best-of=2", "--max-input-tokens=64", "--max-output-tokens=12", "--wait", "--json"]


def test_from_submission_to_leaderboard_to_teardown(request, tmp_path, backing):
    chromium = request.getfixturevalue("browser")
    (record := tmp_path / "record.json").write_text(json.dumps(RECORD))
    with ControlProcess(tmp_path, **backing) as fleet:
        funny = fleet.command("submit", SMOL, "--file", record, "--name", "funny", *BRIEF)
        plain = fleet.command("submit", SMOL, "--name", "plain", *BRIEF)
        assert [each["model_num_parameters"] for each in (funny, plain)] == [134_515_008] * 2
        assert all(each["quality"]["quant"] == "q8_0" for each in (funny, plain))
        chat = {"bot_name": "Ann", "chat_history": [{"sender": "You", "message": "Hello"}]}
        reply = fleet.http.post("/models/funny_v1/chat", json=chat).json()
        assert reply["model_input"] == 'You: Hello\nAnn <style="funny">:'
        fleet.command("promote", "plain_v1")
        question = [{"role": "user", "content": "What is the capital of France?"}]
        assert "Paris" in fleet.chat("production", messages=question, max_tokens=12).text

        with opened(chromium, fleet) as page:
            page.get_by_role("link", name="Arena").click()
            say(page, "What shall we do today?")
            page.get_by_role("button", name="A is better").click(timeout=120_000)
            expect(page.locator(".won .contender")).to_contain_text("_v1")
            ranked = [page.locator(f".side{kind} .contender").inner_text() for kind in (".won", ":not(.won)")]
            page.get_by_role("link", name="Leaderboard").click()
            expect(page.locator("tbody b")).to_have_text(ranked)
        rows = fleet.command("leaderboard", "--json")
        assert [(row["submission_id"], row["num_wins"]) for row in rows] == list(zip(ranked, (1, 0), strict=True))
        assert [line.split()[0] for line in fleet.command("leaderboard").splitlines()[1:]] == ranked

        (chats := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": question}))
        assert fleet.command("judge", "production", chats, "--pair", *ranked).startswith("line 1: ")
        assert [row["num_battles"] for row in fleet.command("leaderboard", "--source=model", "--json")] == [1, 1]

        for name in ranked:
            assert fleet.command("teardown", name, "--force") == f"{name} is torndown\n"
            assert fleet.stored(name) == []
        assert fleet.processes() == []
        rows = csv.DictReader(fleet.command("leaderboard", "--csv").splitlines())
        assert [(row["status"], row["num_battles"]) for row in rows] == [("torndown", "1")] * 2
