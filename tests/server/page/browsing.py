"""Chromium, and what a user does in it."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from stoker.engine.request import Delta, Prefilled
from tests.server.harness import PATIENCE

expect.set_options(timeout=PATIENCE * 1000)

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
MARKUP = '<img src="x" onerror="document.title=1"><script>document.title=1</script><b>bold</b>'
PASTE = """async (bytes) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted.png", { type: "image/png" }));
    const event = new ClipboardEvent("paste", { clipboardData, bubbles: true });
    document.querySelector(".composer textarea").dispatchEvent(event);
}"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=QUIET) as browser:
        yield browser


@contextmanager
def opened(browser, served, **options):
    """Fails on any script error, breach of the content policy, or request to elsewhere."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: line.text.startswith("Failed to load resource") or faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(served.url) or faults.append(request.url))
        page.goto(served.url)
        yield page
    assert faults == []


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def write(served, text, finish="stop"):
    """Answers the next request, three characters to a token. Returns the request and its sink."""
    request, sink = served.engine.submitted.get(timeout=PATIENCE)
    sink(Prefilled(0))
    for start in range(0, len(text), 3):
        sink(Delta(0, 5, text[start : start + 3]))
    if finish:
        sink(Delta(0, 5, "", None, finish))
    return request, sink


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def fault_of(field):
    """The error that is shown beside it."""
    return field.locator("xpath=../..").get_by_role("alert")
