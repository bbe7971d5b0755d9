"""The manual's pages hang together."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in re.findall(r"(?m)^#+ (.*)", prose(page))}


def links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        yield (page.parent / target).resolve() if target else page, anchor


def test_every_link_leads_to_a_file_and_a_heading():
    assert not [
        (page.name, target.name, anchor)
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


def test_the_readme_lists_every_page():
    assert not set(PAGES[1:]) - {target for target, _ in links(PAGES[0])}


def test_the_files_and_folders_that_the_pages_name_exist():
    folders = "|".join(["tests", "scripts", *(path.name for path in (ROOT / "services").iterdir() if path.is_dir())])
    named = {path for page in PAGES for path in re.findall(rf"`((?:{folders})/[\w/.]*)`", prose(page))}
    assert len(named) > 50
    assert not [path for path in named if not any((root / path).exists() for root in (ROOT, ROOT / "services"))]
