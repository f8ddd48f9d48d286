"""The Models view, in Chromium, against a hub on loopback."""

import threading

import pytest
from playwright.sync_api import expect

from tests.checkpoint.stores.builders import manifest_of, publish
from tests.library import CHAT, GGUF, served_library
from tests.server.harness import NAME, PATIENCE
from tests.server.page.browsing import PHONE, button, fault_of, opened

pytestmark = pytest.mark.slow


def test_a_model_is_pulled_with_progress_loaded_and_removed(browser, library_hub):
    go_on = threading.Event()

    def half_then_wait(name, first, data):
        if name == "model.safetensors" and len(data) > 2**18:
            if not first:
                return data[: len(data) // 2]
            go_on.wait(PATIENCE)
        return data

    library_hub.alter = half_then_wait
    with served_library() as served, opened(browser, served, **PHONE) as page:
        page.get_by_role("link", name="Pull one").click()
        name, state = page.get_by_label("Hugging Face model"), page.locator(".models .badge")
        name.fill("acme/absent")
        name.press("Enter")
        expect(fault_of(name)).to_contain_text("is not a model on Hugging Face")
        name.fill(CHAT)
        page.reload()
        button(page, "Pull").dblclick()
        expect(page.locator(".pull")).to_contain_text("model.safetensors:")
        page.wait_for_function("() => Math.abs(document.querySelector('progress').value - 0.5) < 0.3")
        button(page, "Stop").click()
        expect(page.locator(".pull")).to_contain_text("Stopped")
        go_on.set()
        button(page, "Pull").click()
        expect(page.locator(".pull")).to_contain_text(f"Pulled {CHAT}")
        expect(page.locator(".models [data-label=Format]")).to_contain_text("F32")
        expect(page.locator(".chat .picker option")).to_have_text(["chat"])
        assert page.locator(".models").evaluate("each => each.scrollWidth") == 360

        for action, then in (("Load", "loaded"), ("Unload", "unloaded")):
            button(page, f"{action}: {CHAT}").click()
            expect(state).to_have_text(then)
        page.once("dialog", lambda dialog: dialog.dismiss())
        button(page, f"Remove: {CHAT}").click()
        assert served.pool.names == [CHAT]
        page.once("dialog", lambda dialog: dialog.accept())
        button(page, f"Remove: {CHAT}").click()
        expect(page.locator(".models tbody")).to_contain_text("none yet")


def test_what_cannot_be_removed_says_why(browser, library_hub, published, tmp_path):
    store = tmp_path / "ollama"
    publish(store, "library/theirs/latest", manifest_of(store, published / GGUF / "chat-Q8_0.gguf"))
    with served_library() as served, opened(browser, served) as page:
        served.http.post("/api/pull", json={"model": CHAT})
        served.http.post("/api/copy", json={"source": CHAT, "destination": "short"})
        page.get_by_role("link", name="Models").click()
        expect(page.locator(".models tr", has_text="In Ollama's store").get_by_role("button")).to_have_text(["Load"])
        page.once("dialog", lambda dialog: dialog.accept())
        button(page, f"Remove: {CHAT}").click()
        expect(page.locator(".models tbody tr").first).to_contain_text("has the weights of short")


def test_a_server_that_was_given_its_models_offers_no_pull(page):
    page.get_by_role("link", name="Models").click()
    expect(page.locator(".models [data-label=Format]")).to_contain_text("F32")
    expect(page.locator(".models").get_by_role("button")).to_have_text(["Unload"])
    expect(page.locator(".models")).to_contain_text(NAME)
