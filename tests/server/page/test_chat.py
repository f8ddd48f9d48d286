"""The Chat view in Chromium: nothing that was typed or answered is lost."""

import json
import threading
from contextlib import closing

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import stoker
from stoker.chat.images.vision import Vision
from stoker.config import ServerConfig
from stoker.engine.request import Delta, Failed
from stoker.server.pool import Pool
from tests.chat.images.towers import file_of, picture, save_qwen
from tests.server.harness import PATIENCE, serving, serving_pool
from tests.server.page.browsing import PASTE, PHONE, button, fault_of, opened, send, write

pytestmark = pytest.mark.slow

CHAT = "**/v1/chat/completions"


def sent_with(page, text):
    with page.expect_request(CHAT) as sent:
        send(page, text)
    return [each["content"] for each in sent.value.post_data_json["messages"]]


def answered(page, served, text):
    write(served, text)
    expect(page.locator(".answer").last).to_have_text(text)
    expect(button(page, "Send")).to_be_visible()


@pytest.mark.parametrize("commits", [True, False])
def test_a_reload_during_a_reply_loses_nothing(page, served, commits):
    send(page, "One")
    if not commits:  # as when the page is gone before the browser has taken the write
        page.evaluate("""() => {
            const put = IDBObjectStore.prototype.put;
            IDBObjectStore.prototype.put = function (value, key) {
                if (!value.reply?.content) return put.call(this, value, key);
                this.transaction.addEventListener("complete", (event) => event.stopImmediatePropagation());
            };
        }""")
    write(served, "so far", finish=None)
    expect(page.locator(".answer")).to_have_text("so far")
    page.keyboard.type("A draft")
    page.reload()
    expect(page.locator(".question")).to_have_text("One")
    expect(page.locator(".answer")).to_have_text("so far")
    expect(page.locator(".figures")).to_contain_text("Interrupted")
    expect(page.get_by_label("Message")).to_have_value("A draft")
    assert sent_with(page, "Two") == ["One", "so far", "Two"]


def test_chats_are_listed_reopened_and_deleted(page, served):
    titles = page.locator(".chats li[data-id] > :first-child")
    send(page, "One")
    _, sink = write(served, "Begun", finish=None)
    expect(page.locator(".answer")).to_have_text("Begun")
    button(page, "New chat").click()
    page.keyboard.type("Never sent")
    sink(Delta(0, 5, ", and ended.", None, "stop"))
    expect(titles).to_have_text(["Never sent", "One"])
    button(page, "One").click()
    expect(page.locator(".answer")).to_have_text("Begun, and ended.")
    expect(button(page, "Send")).to_be_visible()

    other = page.context.new_page()
    other.goto(served.url)
    button(other, "Never sent").click()
    expect(other.get_by_label("Message")).to_have_value("Never sent")
    button(other, "One").click()
    expect(other.locator(".question")).to_have_text("One")
    for tab, text in ((other, "There"), (page, "Here")):
        send(tab, text)
        answered(tab, served, "Yes.")
    page.reload()
    expect(page.locator(".question")).to_have_text(["One", "There", "Here"])
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete: One").click()
    expect(titles).to_have_text(["Never sent"])
    page.reload()
    expect(titles).to_have_text(["Never sent"])
    expect(page.locator(".turn")).to_have_count(0)


def test_the_list_unfolds_on_a_phone(browser, served):
    with opened(browser, served, **PHONE) as page:
        page.get_by_label("Message").fill("One")
        button(page, "New chat").tap()
        expect(button(page, "One")).to_be_hidden()
        button(page, "Saved chats").tap()
        button(page, "One").tap()
        expect(page.get_by_label("Message")).to_be_visible()
        expect(page.get_by_label("Message")).to_have_value("One")


def test_a_chat_of_release_0_1_0_opens_whole_and_is_saved(page):
    dot = "data:image/gif;base64,R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw=="
    figures = {"tokens": 9, "speed": 20.5, "model": "org/smol", "wait": 0.4, "ending": "stop", "thoughtSeconds": 2}
    turns = [{"question": f"Q{n}", "reply": {"content": f"A{n}", "reasoning": "Hm.", **figures}} for n in range(11)]
    turns[1]["images"] = [{"name": "dot.gif", "url": dot}]
    turns[2]["reply"] = {"content": "", "reasoning": "", "error": "prompt is too long"}
    page.evaluate("old => sessionStorage.setItem('stoker.1.chat', old)", json.dumps(turns))
    for _ in range(2):
        page.reload()
        expect(page.locator(".question")).to_have_text([each["question"] for each in turns])
        expect(page.locator(".answer")).to_have_text([each["reply"]["content"] for each in turns])
        expect(page.get_by_alt_text("dot.gif")).to_have_attribute("src", dot)
        expect(page.locator(".reply").first).to_contain_text("Thought for 2.0 s")
        expect(page.locator(".figures").first).to_contain_text("20.5 tokens/s")
        expect(page.locator(".reply .problem")).to_have_text("prompt is too long")
        expect(page.locator(".chats li")).to_have_text(["Q0"])
        assert page.evaluate("sessionStorage.getItem('stoker.1.chat')") == "[]"


def test_a_chat_that_cannot_be_saved_says_so_and_is_saved_once_it_can(page, served):
    page.evaluate("() => { window.put = IDBObjectStore.prototype.put; IDBObjectStore.prototype.put = null; }")
    send(page, "One")
    answered(page, served, "First")
    expect(page.locator(".composer").get_by_role("alert")).to_contain_text("could not be saved")
    page.evaluate("() => { IDBObjectStore.prototype.put = window.put; }")
    send(page, "Two")
    answered(page, served, "Second")
    expect(page.locator(".composer").get_by_role("alert")).to_have_count(0)
    page.reload()
    expect(page.locator(".answer")).to_have_text(["First", "Second"])


def test_a_message_stopped_before_its_first_token_is_sent_with_the_next(page, served):
    send(page, "One")
    served.engine.submitted.get(timeout=PATIENCE)
    page.locator(".question").click()  # Escape works outside the box too
    page.keyboard.press("Escape")
    expect(page.locator(".figures")).to_have_text("Stopped")
    assert sent_with(page, "Two") == ["One\n\nTwo"]


def test_a_double_click_on_send_sends_once(page, served):
    page.get_by_label("Message").fill("One")
    button(page, "Send").dblclick(delay=30)
    answered(page, served, "First")
    expect(page.locator(".turn")).to_have_count(1)
    assert served.engine.aborted.empty()


def test_a_retry_that_fails_or_is_stopped_keeps_the_reply(page, served):
    send(page, "One")
    answered(page, served, "First")
    for end in (lambda sink: sink(Failed("a step failed")), lambda _: button(page, "Stop").click()):
        button(page, "Retry").click()
        _, sink = write(served, "Second", finish=None)
        expect(page.locator(".answer")).to_have_text("Second")
        end(sink)
        expect(page.locator(".answer")).to_have_text("First")
        expect(page.locator(".reply").get_by_role("alert")).to_contain_text("The earlier reply is kept")
    page.reload()
    expect(page.locator(".answer")).to_have_text("First")
    button(page, "Retry").click()
    answered(page, served, "Third")
    page.reload()
    expect(page.locator(".answer")).to_have_text("Third")


def test_errors_are_in_the_pages_words_beside_their_cause(page, served):
    button(page, "Settings").click()
    page.get_by_label("Repetition penalty").fill("0")
    page.keyboard.press("Escape")
    send(page, "x" * 3000)
    expect(fault_of(page.get_by_label("Repetition penalty"))).to_have_text("Enter a number from 0.01 to 1000.")
    page.keyboard.type("1")
    button(page, "Done").click()
    button(page, "Send").click()
    expect(page.locator(".reply")).to_contain_text("This chat is too long for the model: it has at least")
    expect(page.locator(".reply")).to_contain_text("is not sent with later ones")
    page.keyboard.type("More")
    button(page, "Edit").click()
    expect(page.get_by_label("Message")).to_have_value("x" * 3000 + "\n\nMore")
    expect(page.locator(".turn")).to_have_count(0)


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return save_qwen(tmp_path_factory.mktemp("seer") / "model").folder


def test_turns_are_saved_past_5_mb_of_images(browser, seer, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (580, 580, 3), np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "noise.png")
    assert 10**6 < path.stat().st_size < 2**20
    with stoker.LLM(seer) as llm, serving(llm, stalled=True) as served, opened(browser, served) as page:
        page.route(
            CHAT, lambda route: route.fulfill(body='data: {"choices":[{"delta":{"content":"So."}}]}\ndata: [DONE]\n')
        )
        for question, count in (("One", 5), ("Two", 0), (None, 1)):
            page.locator("[type=file]").set_input_files([path] * count)
            expect(page.locator(".attachments img")).to_have_count(count)
            if question:
                send(page, question)
                expect(page.locator(".turn", has_text=question).locator(".answer")).to_have_text("So.")
                expect(button(page, "Send")).to_be_visible()
        page.reload()
        expect(page.locator(".answer")).to_have_text(["So.", "So."])
        expect(page.locator(".turn img")).to_have_count(5)
        expect(page.locator(".attachments img")).to_have_count(1)


def test_an_image_being_read_is_shown_so_and_a_text_model_can_go_on(browser, tiny, seer, monkeypatch):
    encode, go_on = Vision._encode, threading.Event()
    monkeypatch.setattr(Vision, "_encode", lambda *arguments: go_on.wait(PATIENCE) and encode(*arguments))
    others = f"seer={seer}", f"later={tiny._model.name}"
    config = ServerConfig(model=tiny._model.name, served_model_name="text", extra_model=others, threads=1)
    with closing(Pool.open(config)) as pool, serving_pool(pool, config) as served, opened(browser, served) as page:
        picker = page.get_by_label("Model", exact=True)
        button(page, "Settings").click()
        page.get_by_label("Max tokens").fill("2")
        button(page, "Done").click()
        picker.select_option("seer")
        page.evaluate(PASTE, list(file_of(picture(32, 40))))
        send(page, "What?")
        expect(page.locator(".reply .pulse:visible")).to_have_text("Reading the image…")
        page.get_by_role("link", name="Status").click()
        expect(page.locator(".tiles .figure").first).to_have_text("1")
        go_on.set()
        page.get_by_role("link", name="Chat").click()
        for model in ("text", "later"):  # one is known to read only text, and the other has not loaded
            expect(button(page, "Send")).to_be_visible()
            picker.select_option(model)
            send(page, "Why?")
            expect(page.locator(".reply").last.locator(".model")).to_have_text(model)
            expect(page.locator(".reply").last).to_contain_text("did not see the images")
        expect(page.locator(".reply .problem")).to_have_count(0)
