"""The manual's links lead somewhere, and its generated page is current."""

import re
import subprocess
import sys
from functools import cache
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    found = [urlsplit(target) for each in inline if (target := each.attrs.get("href") or each.attrs.get("src"))]
    return [each for each in found if not each.scheme]


def anchors(page):
    """As GitHub makes them from headings."""
    titles = [text.content for opening, text in pairwise(tokens(page)) if opening.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    broken = []
    for link in links(page):
        target = page.parent / unquote(link.path) if link.path else page
        if not target.exists() or (link.fragment and link.fragment not in anchors(target)):
            broken.append(link.geturl())
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.path for link in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) - linked == set()


def test_the_reference_of_flags_is_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/cli_reference.py", tmp_path / "cli.md"], check=True)
    assert (ROOT / "docs/cli.md").read_text("utf-8") == (tmp_path / "cli.md").read_text("utf-8"), "run `make docs`"
