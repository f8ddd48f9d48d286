"""The fleet's pages in Chromium."""

import pytest
from playwright.sync_api import expect

from stoker.fleet.release import Safety
from tests.fleet.front import HELLO, add_votes, deployment, front, ok
from tests.fleet.rig import ADMIN, add_deployed, bare_fleet
from tests.server.page.browsing import MARKUP, browser, button, fault_of, opened  # noqa: F401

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
        expect(page.locator(".problem")).to_contain_text("The arena needs two models")
        with deployment("one_v1", MARKUP) as one, deployment("two_v1", "") as two:
            for name, bot in (("one", one), ("two", two)):
                add_deployed(fleet, name, bot.url, generation_params={"max_output_tokens": 200})
            page.get_by_role("button", name="Send").click()
            expect(page.get_by_role("button", name="Tie")).to_be_visible()
        assert sorted(page.locator(".side p").all_inner_texts()) == ["(an empty reply)", MARKUP]
        expect(page.locator(".problem")).to_be_hidden()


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
            expect(page.locator(".banner")).to_contain_text("no model of that name")


def test_safety_that_no_judge_scored_says_so(chromium, tmp_path):
    with bare_fleet(tmp_path) as fleet:
        own = Safety(safe=9, samples=10, judge="itself: Is it safe?", method="own")
        for name, safety in (("ann", None), ("bob", own)):
            fleet.store.update(add_deployed(fleet, name), safety=safety)
        with front(fleet) as http, opened(chromium, http) as page:
            expect(page.locator("[data-label=Safe]")).to_have_text(["Not scored", "90.0% ± 9.5, self-judged"])
            page.get_by_role("link", name="bob_v1").click()
            expect(page.locator(".tiles")).to_contain_text("does not count")


BATTLES, VOTE = "**/arena/battles", "**/vote"


@pytest.fixture
def arena(chromium, start):
    _, http = start()
    with opened(chromium, http) as page:
        page.get_by_role("link", name="Arena").click()
        yield page


def test_a_vote_whose_answer_was_lost_stands_and_the_chat_goes_on_from_its_winner(arena, bots):
    say(arena, "Hello")
    arena.route(VOTE, lambda route: (route.fetch(), route.abort()), times=1)
    won, lost = (arena.locator(".side", has_text=text).locator("h3").inner_text() for text in ("Ahoy", "Hi."))
    button(arena, f"{won} is better").click()
    expect(arena.locator(".problem:visible")).to_contain_text("did not confirm your vote")
    button(arena, f"{lost} is better").click()
    expect(arena.locator(".won .contender")).to_have_text("ann_v1")
    expect(arena.locator(".verdict")).to_contain_text("first vote had already been counted")
    expect(arena.locator(".problem:visible")).to_have_count(0)
    say(arena, "And then?")
    expect(button(arena, "Tie")).to_be_visible()
    assert "Ahoy there." in bots.bob.prompts[-1] and "Hi." not in bots.bob.prompts[-1]


def test_a_message_whose_battle_fails_comes_back_with_what_was_typed_since(arena):
    held, box = [], arena.get_by_role("textbox", name="Message")
    arena.route(BATTLES, lambda route: held.append(route))
    say(arena, "Hello")
    expect(box).to_have_attribute("placeholder", "The replies are being written…")
    box.fill("Typed on")
    refusal = {"message": "the deployment did not answer (ConnectError); try again", "code": "model_not_ready"}
    held.pop().fulfill(status=503, json={"error": refusal})
    expect(box).to_have_value("Hello\nTyped on")
    expect(arena.locator(".composer .problem")).to_have_text("A model did not answer. Send your message again.")
    button(arena, "Send").click()
    box.fill("More")
    arena.reload()
    expect(box).to_have_value("Hello\nTyped on\nMore")


def test_a_reload_keeps_the_chat_and_a_tie_leaves_its_mark(arena, bots):
    expect(arena.locator(".welcome")).to_contain_text("stores the chat as you send it")
    arena.get_by_label("Character's name").fill("You")
    arena.get_by_label("Persona").fill("A sailor.")
    say(arena, "Hello")
    expect(fault_of(arena.get_by_label("Character's name"))).to_contain_text("other than “You”")
    arena.get_by_label("Character's name").fill("Ann")
    button(arena, "Send").click()
    expect(arena.get_by_placeholder("Vote to go on")).to_be_visible()
    arena.reload()
    button(arena, "Tie").click()
    expect(arena.locator(".tied")).to_have_count(2)
    arena.keyboard.type("And then?")
    arena.reload()
    expect(arena.locator(".tied .contender")).to_contain_text(["_v1", "_v1"])
    expect(arena.locator(".verdict")).to_have_text("You called it a tie. The chat goes on from A.")
    first = arena.locator(".side p").first.inner_text()
    button(arena, "Send").click()
    expect(button(arena, "Tie")).to_be_visible()
    assert all(each in bots.bob.prompts[-1] for each in ("A sailor.", "Hello", first, "And then?"))


def test_a_deployment_that_is_down_says_so_and_why(chromium, start):
    fleet, http = start()
    del fleet.deployer["bob_v1"]
    fleet.not_restored["bob_v1"] = "it cannot be restarted yet: it needs 2 GiB of RAM"
    fleet.store.update(add_deployed(fleet, "cat"), status="torndown")
    assert "has 1 running, and 1 down" in http.post("/arena/battles", json=HELLO).text
    with opened(chromium, http) as page:
        expect(page.locator("[data-label=Status]")).to_have_text(["deployed", "down", "removed"])
        expect(page.locator("tr", has_text="bob_v1")).to_contain_text("needs 2 GiB of RAM")
        page.get_by_role("link", name="bob_v1").click()
        expect(page.locator(".submission header .badge.failed")).to_have_text("down")
        expect(page.locator(".submission header .problem")).to_contain_text("needs 2 GiB of RAM")


def test_names_are_whole_at_every_width_and_a_refresh_keeps_the_focus(chromium, tmp_path):
    with bare_fleet(tmp_path) as fleet:
        ann, bob = (add_deployed(fleet, f"{name}-instruct-tuned") for name in ("ann", "bob"))
        add_votes(fleet, ann, bob, 1, 0)
        with front(fleet) as http, opened(chromium, http) as page:
            link = page.get_by_role("link", name=bob)
            for width in (360, 720, 820, 1024, 1060, 1260):
                page.set_viewport_size({"width": width, "height": 700})
                assert link.evaluate("each => each.getClientRects().length") <= (2 if width == 360 else 1), width
                cut = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
                assert page.locator(".board :is(.scrolls, td, small)").evaluate_all(cut) == 0, width
            link.focus()
            own = {"submissions": {"a": ann, "b": bob}, "replies": {"a": "x", "b": "y"}}
            for _ in range(3):
                battle = ok(http.post("/arena/battles/own", json=own, headers=ADMIN))["battle_id"]
                ok(http.post(f"/arena/battles/{battle}/vote", json={"winner": "b"}))
            expect(page.locator("tbody b")).to_have_text([bob, ann])
            expect(link).to_be_focused()


def test_a_release_under_way_lists_what_is_to_come_and_keeps_its_place(chromium, tmp_path):
    with bare_fleet(tmp_path) as fleet:
        name = add_deployed(fleet, "ann")
        profile = fleet.store.get(name).latencies
        release = fleet.store.update(name, status="pending", task="release", latencies=())
        fleet.store.begin_stage(release, "validate")
        fleet.store.log(name, "validate", "A line\n" * 100)
        with front(fleet) as http, opened(chromium, http) as page:
            page.get_by_role("link", name=name).click()
            expect(page.locator("summary .badge")).to_have_text(["running"] + ["waiting"] * 6)
            expect(page.locator("summary b").nth(4)).to_have_text("Stress check")
            expect(page.locator(".tiles .card").last).to_contain_text("Not measured")
            summary, log = page.locator("summary").first, page.locator(".stages pre").first
            summary.press("Enter")
            log.evaluate("each => each.scrollTop = 300")
            fleet.store.log(name, "validate", "The last line")
            fleet.store.end_stage(release, "validate", "failed", 1.0)
            fleet.store.update(name, latencies=profile[:2])
            expect(page.locator("summary b")).to_have_text(["Check the model", "Stop", "Delete its files"])
            expect(log).to_contain_text("The last line")
            expect(log).to_have_js_property("scrollTop", 300)
            expect(summary).to_be_focused()
            expect(page.locator(".tiles .card").last).to_contain_text("measured from 1.0 s to 2.0 s")
            expect(page.locator(".chart .axis.label")).to_contain_text(["Batch size"] * 2)
