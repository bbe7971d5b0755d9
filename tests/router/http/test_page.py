"""The page, in Chromium. To the browser it lies under a prefix, and any request outside that fails the test."""

import contextlib
import json
import re

import pytest
from playwright.sync_api import Error, expect, sync_playwright

from tests.support.programs import need
from tests.support.scripted import KEY, MARKUP, THOUGHT
from tests.support.servers import PATIENCE

pytestmark = pytest.mark.slow

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
CODE = "if a < b:\n    print('</code><b>&amp;')  # " + "wide " * 40
MARKDOWN = f"""# Trees
Some **bold**, `<i>code</i>`, a\\*star and [a link](https://example.invalid/?a=1&b=2).

3. Oak
   - [x] planted
4. Elm

> Quoted

| Name | Height |
|---|--:|
| *Ash* | 30 |

```python
{CODE}
```

[click](javascript:alert(1)) <javascript:alert(1)> ![a picture](https://example.invalid/secret.png)

<div onclick="alert(1)">
<!-- hidden -->
</div>
"""
expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
def browser():
    program = need("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@contextlib.contextmanager
def opened(browser, server, **options):
    """Its `sent` has the body of each chat request."""
    root, faults = server.url.removesuffix("v1"), []

    def strip_prefix(route, request):
        if not request.url.startswith(f"{root}some/prefix"):
            faults.append(request.url)
            return route.abort()
        if request.post_data:
            page.sent.append(json.loads(request.post_data))
        route.continue_(url=root + request.url.removeprefix(f"{root}some/prefix").lstrip("/"))

    with browser.new_page(**options) as page:
        page.sent = []
        page.set_default_timeout(1000 * PATIENCE)
        page.route("**", strip_prefix)
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Failed to load" in said.text or faults.append(said.text))
        page.goto(f"{root}some/prefix")
        yield page
    assert not faults


@pytest.fixture
def locked(browser, scripted_server):
    with opened(browser, scripted_server) as page:
        yield page


@pytest.fixture
def page(locked):
    give_key(locked, KEY)
    expect(locked.locator("#state")).to_have_text("ready")
    return locked


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Use key").click()


def ask(page, text, wait=True):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    answer = page.locator(".assistant").last
    if wait:
        expect(answer).to_have_attribute("aria-busy", "false")
    return answer


def hold(page, path):
    """The requests to this path wait in the list that is returned, for the test to answer them."""
    held = []
    page.route(f"**/{path}", lambda route: held.append(route))
    return held


def next_held(page, held):
    while not held:
        page.wait_for_timeout(10)
    return held.pop(0)


def reply_with(page, text):
    """The next answer has this text, which no test model would write."""
    events = [{"choices": [{"delta": {"content": text}}]}, {"choices": [], "usage": {"completion_tokens": 1}}]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    page.route("**/completions", lambda route: route.fulfill(body=body, content_type="text/event-stream"), times=1)


def shown(page):
    return page.locator("#log :is(.user, .text:not(:empty))").all_text_contents()


def last_sent(page):
    return [turn["content"] for turn in page.sent[-1]["messages"]]


def test_a_wrong_key_shows_nothing_and_the_right_one_lasts(locked):
    for key, said in (("clé", "only printable ASCII"), ("wrong", "refused that key")):
        give_key(locked, key)
        expect(locked.locator("#key-problem")).to_contain_text(said)
    assert "key" in ask(locked, "[greet]").locator(".error").inner_text()
    assert locked.locator("#workers li").count() == 0 and "scripted" not in locked.content()
    give_key(locked, KEY)
    locked.reload()
    expect(locked.locator("#workers .state")).to_have_text("ready")
    expect(locked.get_by_label("Model")).to_have_value("scripted")


def test_a_conversation_shows_reasoning_errors_and_markup_as_text(page):
    page.get_by_label("System prompt").fill("Be brief.")
    answer = ask(page, "<b>Now</b>[think]")
    assert (answer.locator(".reasoning").inner_text(), answer.locator(".text").inner_text()) == (THOUGHT, MARKUP)
    assert "<b>not that</b>" in ask(page, "refuse").locator(".error").inner_text()
    expect(page.get_by_label("Message")).to_have_value("refuse")
    page.get_by_label("Max tokens").fill("2")
    answer = ask(page, "[greet]")
    assert answer.locator(".text").inner_text() == "Hello there" and "Cut off" in answer.inner_text()
    assert [turn["content"] for turn in page.sent[-1]["messages"]] == [
        "Be brief.",
        "<b>Now</b>[think]",
        MARKUP,
        "[greet]",
    ]
    assert page.locator("#log :is(b, i, img, script)").count() == 0 and page.title() == "Tokenyard"

    page.set_viewport_size({"width": 320, "height": 600})
    assert page.evaluate("() => document.documentElement.scrollWidth") == 320
    page.get_by_role("button", name="New chat").click()
    ask(page, "[greet]")
    assert len(page.sent[-1]["messages"]) == 2


def test_an_answer_streams_shows_in_the_figures_and_can_be_stopped(page):
    answer = ask(page, "[forever]", wait=False)
    expect(answer.locator(".text")).to_contain_text("tick tock tick")
    expect(page.locator("#running")).to_have_text("1")
    expect(page.locator("#rate")).not_to_have_text(re.compile(r"^\D*0?$"))
    page.get_by_role("button", name="Stop").click()
    expect(answer.locator(".note")).to_have_text("Stopped")
    expect(page.locator("#running")).to_have_text("0")


def test_the_policy_keeps_out_what_the_page_did_not_bring(browser, scripted_server):
    with browser.new_page() as page:
        page.goto(scripted_server.url.removesuffix("v1"))
        with pytest.raises(Error, match="TrustedHTML"):
            page.evaluate("() => document.body.innerHTML = '<b></b>'")
        with page.expect_console_message(lambda said: "Content Security Policy" in said.text):
            page.evaluate("url => { new Image().src = url }", f"{scripted_server.url}/models")


def test_a_key_is_not_accepted_before_the_server_does_and_never_takes_the_focus_back(locked):
    expect(locked.get_by_label("API key")).to_be_focused()
    held, message = hold(locked, "status"), locked.get_by_label("Message")
    give_key(locked, "wrong")
    check = next_held(locked, held)
    expect(locked.locator("#unlock")).to_contain_text("Checking")
    assert locked.get_by_label("API key").is_visible()
    message.press_sequentially("Half a ")
    check.fallback()
    expect(locked.locator("#key-problem")).to_contain_text("refused that key")
    locked.keyboard.type("sentence")
    expect(message).to_have_value("Half a sentence")
    give_key(locked, KEY)
    next_held(locked, held).fallback()
    expect(locked.locator("#unlock")).to_be_hidden()
    expect(message).to_be_focused()


def test_the_message_box_has_the_focus_unless_the_key_is_refused_even_before_the_first_frame(page):
    page.reload()
    expect(page.get_by_label("Message")).to_be_focused()
    page.add_init_script("window.fetch = async () => new Response('{}', { status: 401 })")
    page.reload()
    page.evaluate("() => new Promise(requestAnimationFrame)")
    expect(page.get_by_label("API key")).to_be_focused()


def test_a_full_context_is_explained_and_told_from_max_tokens(browser, tiny_server):
    with opened(browser, tiny_server) as page:
        expect(page.locator("#state")).to_have_text("ready")
        error, message, most = page.locator(".error[role]").last, page.get_by_label("Message"), page.get_by_label("Max")
        page.get_by_label("Temperature").fill("0")
        ask(page, "x" * 100)
        expect(error).to_have_text("This message is too long for the model's context of 64 tokens. Shorten it.")
        most.fill("3")
        assert "Cut off by the Max tokens setting" in ask(page, "Oak").inner_text()

        page.get_by_role("button", name="New chat").click()
        most.fill("60")
        ask(page, "Oak")
        expect(error).to_have_text(re.compile(r"Max tokens is set to 60, but .* 64 tokens has only \d+ tokens left"))
        page.get_by_role("button", name="Clear Max tokens and send").click()
        expect(page.locator("#log")).to_contain_text("the conversation has filled the model's context of 64 tokens")

        for remedy in ("Remove the older half and send", "Send in a new chat"):
            ask(page, "ok")
            expect(error).to_contain_text("This conversation has outgrown the model's context of 64 tokens")
            expect(message).to_have_value("ok")
            page.get_by_role("button", name=remedy).click()
            expect(page.locator(".assistant > .note")).to_contain_text(["tokens in"])
            assert last_sent(page) == ["ok"] == shown(page)[:-1] and page.locator(".unsent").count() == 0


def test_what_is_shown_is_what_is_sent(page):
    message = page.get_by_label("Message")
    ask(page, "One[greet]")
    held = hold(page, "completions")
    answer = ask(page, "Never answered", wait=False)
    next_held(page, held)
    message.fill("A draft")
    page.get_by_role("button", name="Stop").click()
    expect(answer).to_contain_text("Stopped. Your message got no answer, so it is back in the box.")
    expect(message).to_have_value("Never answered\n\nA draft")
    page.unroute("**/completions")
    page.get_by_label("Max tokens").fill("2")
    assert "Max tokens setting" in ask(page, "Only thoughts[think]").inner_text()
    page.get_by_label("Max tokens").fill("")
    expect(ask(page, "Two[forever]", wait=False)).to_contain_text("tick tock")
    page.get_by_role("button", name="Stop").click()
    expect(answer).to_have_attribute("aria-busy", "false")
    ask(page, "Three[greet]")
    assert last_sent(page) == shown(page)[:-1] and last_sent(page)[::2] == [
        "One[greet]",
        "Two[forever]",
        "Three[greet]",
    ]


def test_a_double_click_hits_only_its_own_button(page):
    message, stop = page.get_by_label("Message"), page.get_by_role("button", name="Stop")
    message.fill("[forever]")
    page.get_by_role("button", name="Send").dblclick(delay=30)
    expect(page.locator(".text")).to_contain_text("tick tock " * 5)
    message.fill("A draft")
    assert stop.is_visible()
    stop.dblclick(delay=30)
    expect(page.locator(".assistant > .note")).to_have_text("Stopped")
    assert len(page.sent) == 1 and message.input_value() == "A draft"


def test_a_reload_keeps_the_conversation_the_draft_and_the_settings(page):
    fields = {"System prompt": "Be brief.", "Temperature": "0.5", "Max tokens": "900000"}
    for label, value in fields.items():
        page.get_by_label(label).fill(value)
    ask(page, "[think]")
    expect(ask(page, "[forever]", wait=False)).to_contain_text("tick tock")
    page.get_by_label("Message").fill("Next[greet]")
    page.reload()
    assert {label: page.get_by_label(label).input_value() for label in fields} == fields
    assert page.locator(".reasoning").first.inner_text() == THOUGHT
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".text").last).to_have_text("Hello there, friend.")
    assert last_sent(page) == ["Be brief.", *shown(page)[:-1]] and last_sent(page)[4].startswith("tick tock")
    page.get_by_role("button", name="New chat").click()
    page.reload()
    assert not shown(page) and page.get_by_label("Message").input_value() == ""


def test_a_workers_address_stays_selected_while_the_list_is_updated(page):
    address = page.locator("#workers .address")
    address.select_text()
    for _ in range(2):
        page.wait_for_event("requestfinished")
    assert page.evaluate("() => getSelection().toString()") == address.inner_text() != ""


def test_markdown_is_rendered_and_nothing_in_it_runs_or_is_fetched(page):
    reply_with(page, MARKDOWN)
    text = ask(page, "Trees?").locator(".text")
    parts = {"h1": "Trees", "strong": "bold", "p > code": "<i>code</i>", "ol[start='3'] ul li": "planted"}
    parts |= {"blockquote": "Quoted", "td em": "Ash", "td.right": "30", "figcaption span": "python", "pre": CODE}
    assert {selector: text.locator(selector).text_content() for selector in parts} == parts
    links = text.locator("a").evaluate_all("links => links.map(link => link.href)")
    assert links == ["https://example.invalid/?a=1&b=2", "https://example.invalid/secret.png"]
    assert text.locator("img, b, i, [onclick]").count() == 0 and text.locator("input").is_checked()
    for literal in ("a*star", "[click](javascript:alert(1))", '<div onclick="alert(1)">\n<!-- hidden -->'):
        assert literal in text.inner_text()
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    text.get_by_role("button", name="Copy").click()
    expect(text.get_by_role("button")).to_have_text("Copied")
    assert page.evaluate("() => navigator.clipboard.readText()") == CODE

    reply_with(page, too_deep := "> " * 100 + "deep")
    assert ask(page, "Deeper").locator(".text").text_content() == too_deep
    ask(page, "[greet]")
    assert last_sent(page)[1] == MARKDOWN


def test_on_a_phone_enter_starts_a_line_and_wide_answers_fit(browser, tiny_server):
    with opened(browser, tiny_server, **PHONE) as page:
        page.get_by_label("Message").press_sequentially("One\nTwo")
        reply_with(page, MARKDOWN)
        page.get_by_role("button", name="Send").tap()
        expect(page.locator("pre")).to_be_visible()
        assert page.locator(".user").all_inner_texts() == ["One\nTwo"]
        assert page.evaluate("() => [document.documentElement, log].map(each => each.scrollWidth)") == [360, 360]
