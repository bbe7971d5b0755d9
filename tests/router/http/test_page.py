"""The page, in Chromium. To the browser it lies under a prefix, and any request outside that fails the test."""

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
expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
def browser():
    program = need("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def locked(browser, scripted_server):
    """Its `sent` has the body of each chat request."""
    root, faults = scripted_server.url.removesuffix("v1"), []

    def strip_prefix(route, request):
        if not request.url.startswith(f"{root}some/prefix"):
            faults.append(request.url)
            return route.abort()
        if request.post_data:
            page.sent.append(json.loads(request.post_data))
        route.continue_(url=root + request.url.removeprefix(f"{root}some/prefix").lstrip("/"))

    with browser.new_page() as page:
        page.sent = []
        page.set_default_timeout(1000 * PATIENCE)
        page.route("**", strip_prefix)
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Failed to load" in said.text or faults.append(said.text))
        page.goto(f"{root}some/prefix")
        yield page
    assert not faults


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
