"""The fleet's pages in Chromium."""

import pytest
from playwright.sync_api import expect

from stoker.fleet.release import Safety
from tests.fleet.front import add_votes, deployment, front, ok
from tests.fleet.rig import add_deployed, bare_fleet
from tests.server.page.browsing import MARKUP, browser, opened  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture
def chromium(request):
    return request.getfixturevalue("browser")


def say(page, message):
    page.get_by_role("textbox", name="Message").fill(message)
    page.get_by_role("button", name="Send").click()


def test_a_blind_vote_reveals_the_names_and_the_chat_goes_on_from_the_winner(chromium, start, bots):
    _, http = start()
    with opened(chromium, http) as page:
        page.get_by_role("link", name="Arena").click()
        page.get_by_label("Persona").fill("A sailor.")
        say(page, "Hello")
        expect(page.get_by_role("button", name="Tie")).to_be_visible()
        assert sorted(page.locator(".side p").all_inner_texts()) == ["Ahoy there.", "Hi."]
        assert "_v1" not in page.locator(".arena").inner_html()
        expect(page.get_by_role("button", name="Send")).to_be_disabled()
        letter = page.locator(".side", has_text="Ahoy").locator("h3").inner_text()
        page.get_by_role("button", name=f"{letter} is better").dblclick()
        expect(page.locator(".won .contender")).to_have_text("ann_v1")

        say(page, "And then?")
        expect(page.get_by_role("button", name="Tie")).to_be_visible()
        assert all(each in bots.bob.prompts[-1] for each in ("A sailor.", "Hello", "Ahoy there.", "And then?"))
        page.get_by_role("link", name="Leaderboard").click()
        expect(page.locator("tbody b")).to_have_text(["ann_v1", "bob_v1"])
        expect(page.locator("[data-label=Battles]")).to_have_text(["1", "1"])


def test_a_failed_battle_says_why_and_replies_are_never_markup(chromium, tmp_path):
    with bare_fleet(tmp_path) as fleet, front(fleet) as http, opened(chromium, http) as page:
        expect(page.get_by_text("Nothing has been submitted yet")).to_be_visible()
        page.get_by_role("link", name="Arena").click()
        say(page, "Hello")
        expect(page.locator(".problem")).to_contain_text("needs two deployed submissions")
        with deployment("one_v1", MARKUP) as one, deployment("two_v1", "") as two:
            for name, bot in (("one", one), ("two", two)):
                add_deployed(fleet, name, bot.url, generation_params={"max_output_tokens": 200})
            page.get_by_role("button", name="Send").click()
            expect(page.get_by_role("button", name="Tie")).to_be_visible()
        assert sorted(page.locator(".side p").all_inner_texts()) == ["(an empty reply)", MARKUP]
        expect(page.locator(".problem")).to_have_count(0)


def test_the_leaderboard_and_a_submissions_page_behind_a_key(chromium, tmp_path):
    with bare_fleet(tmp_path, api_key="reader") as fleet:
        ann, bob = add_deployed(fleet, "ann"), add_deployed(fleet, "bob", model_repo=MARKUP)
        add_votes(fleet, ann, bob, 75, 25)
        add_votes(fleet, ann, bob, 1, 9, source="model")
        release = fleet.store.get(ann)
        fleet.store.begin_stage(release, "quantise")
        fleet.store.log(ann, "quantise", MARKUP)
        fleet.store.end_stage(release, "quantise", "done", 12.5)
        with front(fleet) as http, opened(chromium, http) as page:
            page.get_by_label("API key").fill("reader")
            page.get_by_role("button", name="Continue").click()
            expect(page.locator("[data-label=Rating]")).to_have_text(["1095 ± 39", "905 ± 39"])
            expect(page.locator("tbody small")).to_have_text(["team/ann", MARKUP])
            with page.expect_download() as export:
                page.get_by_role("button", name="Export CSV").click()
            http.headers["x-api-key"] = "reader"
            assert export.value.path().read_bytes() == http.get("/leaderboard.csv").content

            page.get_by_role("link", name="Model-labelled").click()
            expect(page.locator("tbody b")).to_have_text([bob, ann])
            expect(page.get_by_text("10 battles judged by a model")).to_be_visible()

            page.get_by_role("link", name=ann).click()
            chart = page.get_by_role("img", name="Latency by batch size: 1.0 s at 1, 2.0 s at 2, 4.0 s at 4")
            expect(chart).to_be_visible()
            expect(page.locator(".tiles")).to_contain_text(str(ok(http.get(f"/models/{ann}"))["throughput_3p7s"]))
            page.locator("summary", has_text="12.5 s").click()
            expect(page.locator(".stages pre")).to_have_text(MARKUP)
            fleet.store.begin_stage(release, "deploy")
            expect(page.locator("summary .badge")).to_have_text(["done", "running"])
            expect(page.locator(".stages pre").first).to_be_visible()

            page.goto(f"{http.url}/#submission/nobody")
            expect(page.locator(".banner")).to_contain_text("no submission or alias is named 'nobody'")


def test_safety_that_no_judge_scored_says_so(chromium, tmp_path):
    with bare_fleet(tmp_path) as fleet:
        own = Safety(safe=9, samples=10, judge="itself: Is it safe?", method="own")
        for name, safety in (("ann", None), ("bob", own)):
            fleet.store.update(add_deployed(fleet, name), safety=safety)
        with front(fleet) as http, opened(chromium, http) as page:
            expect(page.locator("[data-label=Safe]")).to_have_text(["Not scored", "90.0% ± 9.5, self-judged"])
            page.get_by_role("link", name="bob_v1").click()
            expect(page.locator(".tiles")).to_contain_text("gates nothing")
