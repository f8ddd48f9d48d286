"""The Decide view, in Chromium."""

import json
from contextlib import closing

import pytest
from playwright.sync_api import expect

from stoker.config import ServerConfig
from stoker.server.pool import Pool
from tests.server.harness import PATIENCE, serving, serving_pool
from tests.server.page.browsing import MARKUP, PHONE, button, fault_of, opened

pytestmark = pytest.mark.slow


@pytest.fixture
def served(tiny):
    with serving(tiny) as running:
        yield running


@pytest.fixture
def form(page):
    page.get_by_role("link", name="Decide").click()
    return page


def test_decisions_are_drawn_as_bars_and_a_refusal_is_beside_its_field(form, tiny):
    form.get_by_label("State").fill('{"paid": true}')
    form.get_by_label("Options").fill(f"billing: about: money\n{MARKUP}")
    button(form, "Decide").dblclick()
    expect(form.get_by_role("meter")).to_have_count(7)
    criteria = {"billing": "about: money", MARKUP: None}
    question = {"type": "choice", "instructions": "Which team should handle this?", "criteria": criteria}
    for name, probability in tiny.decide({"paid": True}, {"q": question})["answers"]["q"]["probabilities"].items():
        meter = form.get_by_role("meter", name=name)
        share = meter.locator("span").bounding_box()["width"] / meter.bounding_box()["width"]
        assert share == pytest.approx(probability, abs=0.01)

    form.get_by_label("State").fill("x" * 3000)
    button(form, "Decide").click()
    expect(fault_of(form.get_by_label("State"))).to_contain_text("This text, with its question, is too long")


def test_numbers_keep_their_order_and_their_digits(form):
    form.get_by_label("State").fill('{"b": 12345678901234567891, "2": 0}')
    form.get_by_label("Options").fill("30\nnone\n10")
    with form.expect_request("**/v1/systemone") as sent:
        button(form, "Decide").click()
    body = json.loads(sent.value.post_data)
    assert list(body["state"].items()) == [("b", 12345678901234567891), ("2", 0)]
    assert list(body["questions"]["1"]["criteria"]) == ["30", "none", "10"]
    expect(form.locator(".result").first.locator("li > :first-child")).to_have_text(["30", "none", "10"])


def test_blank_questions_are_refused_beside_their_fields(form, served):
    questions, options = form.get_by_label("Question", exact=True), form.get_by_label("Options")
    questions.nth(0).fill("")
    questions.nth(1).fill("  ")
    options.fill("a\na: again")
    form.get_by_label("Levels").fill(" \n")
    button(form, "Decide").click()
    for blank in (questions.nth(0), questions.nth(1)):
        expect(fault_of(blank)).to_contain_text("Enter a question")
    expect(fault_of(options)).to_contain_text("Two options are named “a”")
    expect(fault_of(form.get_by_label("Levels"))).to_contain_text("Enter from 2 to 255 levels")
    expect(questions.first).to_be_focused()
    form.keyboard.type("Who?")
    expect(fault_of(questions.first)).to_have_count(0)
    assert served.engine.submitted.empty()
    other = form.context.new_page()
    other.goto(form.url)
    expect(other.get_by_label("Question", exact=True).first).to_have_value("Who?")


def test_an_answer_to_a_question_that_was_edited_meanwhile_is_marked(form):
    held = []
    form.route("**/v1/systemone", lambda route: held.append(route))
    with form.expect_request("**/v1/systemone"):
        button(form, "Decide").click()
    question = form.get_by_label("Question", exact=True).nth(1)
    asked = question.input_value()
    question.fill("Is the customer happy?")
    question.press("Enter")
    (route,) = held
    route.continue_()
    expect(form.get_by_role("meter")).to_have_count(8)
    assert [each.is_visible() for each in form.get_by_text("Out of date").all()] == [False, True, False]
    question.fill(asked)
    expect(form.get_by_text("Out of date").nth(1)).to_be_hidden()


def test_progress_is_on_screen_and_a_run_can_be_stopped(browser, tiny):
    with serving(tiny, stalled=True) as served, opened(browser, served, **PHONE) as page:
        page.get_by_role("link", name="Decide").tap()
        for stop in (button(page, "Stop").click, lambda: page.keyboard.press("Escape")):
            button(page, "Decide").click()
            expect(page.get_by_text("Deciding…")).to_be_in_viewport(ratio=1)
            expect(page.get_by_label("State")).to_be_in_viewport()
            stop()
            expect(page.locator(".outcome")).to_have_text("Stopped")
        assert served.engine.aborted.get(timeout=PATIENCE)


def test_decide_and_chat_each_have_their_model(browser, tiny):
    config = ServerConfig(model=tiny._model.name, served_model_name="one", extra_model=(f"two={tiny._model.name}",))
    with closing(Pool.open(config)) as pool, serving_pool(pool, config) as served, opened(browser, served) as page:
        page.get_by_role("link", name="Decide").click()
        page.locator(".decide").get_by_label("Model").select_option("two")
        page.reload()
        expect(page.locator(".decide").get_by_label("Model")).to_have_value("two")
        expect(page.locator(".chat").get_by_label("Model")).to_have_value("one")
