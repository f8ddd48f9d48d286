"""The page in Chromium, against a real server whose engine's events the tests write."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

import stoker
from stoker.config import ServerConfig
from stoker.engine.request import Delta, Failed
from stoker.server.pool import Pool
from tests.chat.images.towers import file_of, picture, save_qwen
from tests.encoders import save_embedder
from tests.server.harness import NAME, PATIENCE, serving, serving_pool
from tests.server.page.browsing import MARKUP, PASTE, PHONE, button, opened, send, write

pytestmark = pytest.mark.slow

REPLY = """## Title

1. one **strong**
   - nested `a*b`
2. [two](https://site.example/a_(b))

| Left | Right |
|---|--:|
| a \\| b | 1 |

```python
if a < b:
    print("*not* <i>")
```
"""


def rendered(page, texts):
    script = """async (texts) => {
        const { markdown } = await import("/assets/markdown.js");
        return texts.map((text) => markdown(text).map((element) => element.outerHTML).join(""));
    }"""
    return page.evaluate(script, texts)


def test_a_reply_streams_as_markdown(page, served):
    send(page, "Hello")
    _, sink = write(served, REPLY[:-20], finish=None)
    expect(page.locator(".answer pre")).to_contain_text("if a < b:")
    sink(Delta(0, 5, REPLY[-20:], None, "stop"))
    expect(page.locator(".figures")).to_contain_text("tokens/s")
    expect(page.locator(".answer ol > li > ul code")).to_have_text("a*b")
    expect(page.get_by_role("link", name="two")).to_have_attribute("href", "https://site.example/a_(b)")
    expect(page.locator(".answer td")).to_have_text(["a | b", "1"])
    expect(page.locator(".answer pre")).to_have_text('if a < b: print("*not* <i>")')
    expect(page.locator(".answer pre :is(.keyword, .string)")).to_have_text(["if", '"*not* <i>"'])
    expect(button(page, "Send")).to_be_visible()
    button(page, "Copy code").click()
    expect(page.get_by_role("status")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == 'if a < b:\n    print("*not* <i>")'
    page.reload()
    expect(page.get_by_role("heading", name="Title")).to_be_visible()
    button(page, "New chat").click()
    expect(page.locator(".turn")).to_have_count(0)


def test_markdown_cases(page):
    cases = {
        "*a **b** c* ~~d~~": "<p><em>a <strong>b</strong> c</em> <del>d</del></p>",
        "**a *b*** and ***c***": "<p><strong>a <em>b</em></strong> and <strong><em>c</em></strong></p>",
        "snake_case_name, 2 * 3 * 4, a*b*c": "<p>snake_case_name, 2 * 3 * 4, a*b*c</p>",
        "`` a`b `` \\*c\\*": "<p><code>a`b</code> *c*</p>",
        "a\nb\n\n> c\n\n---": "<p>a<br>b</p><blockquote><p>c</p></blockquote><hr>",
        "3. a\n\n4. b\n- c": '<ol start="3"><li><p>a</p></li><li><p>b</p></li></ol><ul><li><p>c</p></li></ul>',
        "**unclosed [x](": "<p>**unclosed [x](</p>",
    }
    assert dict(zip(cases, rendered(page, list(cases)), strict=True)) == cases
    assert all(rendered(page, [REPLY[:end] for end in range(1, len(REPLY))]))
    assert all(rendered(page, [run * 5000 for run in ("> ", "- a ", "- ", "[a](", "*a ", "`a``", "_a ", "|-\n")]))


def test_formulas_are_drawn_and_prices_are_not(page, served):
    plain = ["$5 and $10", "$5-$10", "$HOME/$USER", "5 $ or 6 $ each", "US$5 or US$6", "$(a)$(b)", "$$ and more"]
    assert rendered(page, plain) == [f"<p>{each}</p>" for each in plain]
    assert "formula" not in "".join(rendered(page, ["`$a$`", r"\$a\$", r"see \[1\]", "```\n$$a$$\n```"]))
    send(page, "Solve it")
    inline = r"So $a_1 * b_2 * c$, \(x^2\), $ y $ and $\nothing$ **$\text{<b>}$**"
    block = "\\[\n\\begin{aligned} a &= \\frac12\n- b \\end{aligned}\n\\]"
    write(served, f"{inline}\n{block}\n1. $$\\boxed{{4}}$$")
    expect(page.locator(".answer math")).to_have_count(6)
    expect(page.locator(".answer math[display=block]")).to_have_count(2)
    expect(page.locator(".answer .formula:not(:has(math))")).to_have_text(r"$\nothing$")
    expect(page.locator(".answer :is(em, b, ul)")).to_have_count(0)
    expect(page.locator(".answer mtd").first).to_have_css("text-align", "right")
    above, below = (page.locator(".answer mfrac mn").nth(index).bounding_box() for index in (0, 1))
    assert above["y"] < below["y"]


def test_text_stays_text(page, served):
    links = ["[a](javascript:alert(1))", "[b](JaVaScRiPt:alert(1))", "[c](data:text/html,x)", "<javascript:alert(1)>"]
    send(page, MARKUP)
    write(
        served, f"<think>{MARKUP}</think>{MARKUP} {' '.join(links)} ![picture]({served.url}/a.png)\n\n| {MARKUP} |\n|-|"
    )
    expect(page.locator(".answer th")).to_have_text(MARKUP)
    expect(page.locator(".question")).to_have_text(MARKUP)
    expect(page.locator(".answer > p")).to_have_text(f"{MARKUP} {' '.join(links)} picture")
    expect(page.locator(".transcript :is(img, script, b)")).to_have_count(0)
    expect(page.locator(".transcript a")).to_have_text(["picture"])
    expect(page).to_have_title("Chat · stoker")


def test_reasoning_is_folded(page, served):
    send(page, "Hello")
    _, sink = write(served, "<think>Let me see now.", finish=None)
    expect(page.locator("summary")).to_be_visible()
    expect(page.locator("summary")).to_have_text("Thinking…")
    expect(page.get_by_text("Let me see")).to_be_hidden()
    page.locator("summary").press("Enter")
    sink(Delta(0, 5, "</think>Four.", None, "stop"))
    expect(page.locator(".answer")).to_have_text("Four.")
    expect(page.get_by_text("Let me see now.")).to_be_visible()


def test_stop_errors_retry_and_settings(page, served, tiny):
    send(page, "One")
    request, _ = write(served, "so far", finish=None)
    expect(page.locator(".answer")).to_have_text("so far")
    button(page, "Stop").click()
    assert served.engine.aborted.get(timeout=PATIENCE) == request.id

    button(page, "Retry").click()
    write(served, "again", finish=None)[1](Failed("a step failed"))
    expect(page.locator(".reply").get_by_role("alert")).to_have_text("A step failed.")
    button(page, "Retry").click()
    write(served, "First", "length")
    expect(page.locator(".figures")).to_contain_text("Cut off")
    expect(button(page, "Send")).to_be_visible()

    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    button(page, "Done").click()
    send(page, "x" * 3000)
    expect(page.locator(".reply").get_by_role("alert")).to_contain_text("too long")
    send(page, "Two")
    request, _ = write(served, "Second")
    assert (request.params.temperature, request.params.top_p) == (0, None)
    turns = "<s>system: Be brief.</s><s>user: One</s><s>assistant: First</s><s>user: Two</s><s>assistant: "
    assert list(request.prompt) == tiny.tokenize(turns)


def test_the_key_is_asked_for(browser, tiny):
    with serving(tiny, api_key="secret") as served, opened(browser, served) as page:
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("That key was not accepted.")).to_be_visible()
        page.keyboard.press("Escape")
        button(page, "Enter the key").click()
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Model", exact=True)).to_have_value(NAME)
        expect(page.locator(".banner")).to_be_empty()


def test_a_key_given_through_send_restores_the_page(browser, tiny):
    with serving(tiny, api_key="secret", stalled=True) as served, opened(browser, served) as page:
        page.get_by_label("API key").press("Escape")
        expect(page.locator(".banner")).to_contain_text("needs an API key")
        send(page, "Hello")
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        write(served, "Hi.")
        expect(page.locator(".answer")).to_have_text("Hi.")
        expect(page.locator(".banner")).to_be_empty()
        expect(page.get_by_label("Model", exact=True)).to_have_value(NAME)


def test_status_counts_refusals_and_says_why(page, served):
    served.http.post("/v1/completions", json={"prompt": "a" * 3000})
    served.http.post("/v1/completions", json={"prompt": "a", "top_p": 2})
    served.http.post("/v1/completions", json={"prompt": "a", "model": "other"})
    page.get_by_role("link", name="Status").click()
    expect(page.locator(".tiles")).to_contain_text("3 refused, 0 failed")
    expect(page.get_by_role("table", name="Recent requests").locator("small")).to_contain_text(
        ["no such model", "top_p was not accepted", "longer than the model's context"]
    )


def test_status_on_a_phone(browser, tiny):
    with serving(tiny) as served, opened(browser, served, **PHONE, color_scheme="dark") as page:
        page.get_by_role("link", name="Status").tap()
        expect(page.get_by_text("None yet.")).to_be_visible()
        for _ in range(2):
            served.http.post("/v1/completions", json={"prompt": "a" * 100, "max_tokens": 7, "ignore_eos": True})
        expect(page.get_by_role("table", name="Recent requests").locator("tbody tr")).to_have_count(2)
        expect(page.locator(".tiles .figure").nth(2)).to_have_text("14")
        expect(page.get_by_role("img", name="Cache hits: now 50%")).to_be_visible()
        expect(page.locator(".chart .line")).to_have_count(5)
        assert (
            page.locator(".status:visible").evaluate("each => each.scrollWidth") == page.evaluate("innerWidth") == 360
        )
        assert page.locator("body > header").evaluate("each => each.scrollWidth") == 360
        assert page.locator(".scrolls").evaluate_all("all => all.every(e => e.scrollWidth == e.clientWidth)")
        button(page, f"Unload: {NAME}").tap()
        expect(page.locator(".badge").first).to_have_text("unloaded")
        page.context.set_offline(True)
        expect(page.locator(".banner")).to_have_text("The server cannot be reached.")
        expect(page.locator(".tiles")).to_be_hidden()
        expect(page.locator(".status:visible")).to_contain_text("no figures")
        page.context.set_offline(False)
        expect(page.locator(".tiles")).to_be_visible()


def test_images_are_attached_pasted_and_kept(browser, tmp_path):
    for name, size in {"small.png": (64, 32), "large.bmp": (300, 3000), "unwanted.png": (8, 8)}.items():
        picture(*size).save(tmp_path / name)
    (tmp_path / "notes.png").write_text("not an image")
    with (
        stoker.LLM(save_qwen(tmp_path / "model").folder) as llm,
        serving(llm, stalled=True) as served,
        opened(browser, served) as page,
    ):
        with page.expect_file_chooser() as choosing:
            button(page, "Attach images").click()
        choosing.value.set_files([tmp_path / name for name in ("small.png", "large.bmp", "unwanted.png", "notes.png")])
        expect(page.locator(".attachments .problem")).to_contain_text("notes.png is not an image")
        button(page, "Remove unwanted.png").click()
        page.evaluate(PASTE, list(file_of(picture(32, 40))))
        send(page, "What?")
        first, _ = write(served, "Three.")
        assert [each.grid for each in first.media] == [(4, 8), (37, 3), (5, 4)]
        expect(page.locator(".attachments img")).to_have_count(0)
        expect(button(page, "Send")).to_be_visible()
        page.reload()
        expect(page.get_by_alt_text("large.bmp")).to_have_js_property("naturalHeight", 2048)
        send(page, "Why?")
        assert [each.key for each in write(served, "So.")[0].media] == [each.key for each in first.media]


def test_a_model_of_text_takes_no_attachments(page):
    expect(button(page, "Attach images")).to_be_hidden()
    page.evaluate(PASTE, list(file_of(picture(8, 8))))
    expect(page.locator(".attachments")).to_have_text("This model reads only text.")


@pytest.mark.parametrize("alone", [True, False])
def test_an_encoder_is_offered_only_if_nothing_can_chat(browser, tiny, tmp_path, alone):
    save_embedder(tmp_path)
    others = () if alone else (f"talker={tiny._model.name}",)
    config = ServerConfig(model=str(tmp_path), served_model_name="encoder", extra_model=others)
    with closing(Pool.open(config)) as pool, serving_pool(pool, config) as served, opened(browser, served) as page:
        expect(page.locator(".chat .picker option")).to_have_text(["encoder" if alone else "talker"])
        if alone:
            send(page, "Hello")
            expect(page.get_by_role("log")).to_contain_text("only embeds or scores text")
