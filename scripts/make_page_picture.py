"""Remake docs/page.png: `python scripts/make_page_picture.py`.

It serves a small model on loopback, and has a real conversation on its chat page. It needs playwright and Chromium.
"""

import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect, sync_playwright

PICTURE = Path(__file__).resolve().parents[1] / "docs/page.png"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ("What is the capital of France?", "Write a Python function that checks whether a number is prime.")
WIDTH, HEIGHT = 1100, 830
# Chromium may reach nothing but the server.
OFFLINE = ["--disable-gpu", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def page_url(server: subprocess.Popen[str]) -> str:
    """Wait until the server is ready, which is when it prints its address."""
    assert server.stdout
    for line in server.stdout:
        print(line, end="")
        if found := re.search(r"HTTP  (\S+)/v1", line):
            return found[1]
    sys.exit("The server did not start.")


def photograph(chromium: str, url: str) -> bytes:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT})
        page.goto(url)
        expect(page.locator("#state")).to_have_text("ready")
        page.get_by_label("Temperature").fill("0")  # So that every run gets the same answers.
        for turn, question in enumerate(QUESTIONS):
            page.get_by_label("Message").fill(question)
            page.get_by_label("Message").press("Enter")
            expect(page.locator(".assistant").nth(turn)).to_have_attribute("aria-busy", "false", timeout=60_000)
        return page.screenshot()


def main() -> None:
    chromium = shutil.which("chromium") or sys.exit("Install Chromium first.")
    command = [sys.executable, "-m", "tokenyard", "serve", MODEL, "--port=0", "--grpc-port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            screenshot = photograph(chromium, page_url(server))
        finally:
            server.terminate()
            server.communicate()
    # The page has few colours, so a palette makes the file much smaller.
    Image.open(io.BytesIO(screenshot)).convert("RGB").quantize().save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()
