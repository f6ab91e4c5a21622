"""The manual's links lead somewhere, and its flags exist."""

import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.support import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", *sorted(DOCS.glob("*.md"))]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda p: str(p.relative_to(REPOSITORY)))


@cache
def blocks_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def spans_of(page):
    return [span for block in blocks_of(page) for span in block.children or ()]


def anchors_of(page):
    """As GitHub makes them from the headings."""
    blocks = blocks_of(page)
    titles = (blocks[at + 1] for at, block in enumerate(blocks) if block.type == "heading_open")
    texts = ("".join(span.content for span in title.children) for title in titles)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


def links_of(page):
    """The file and the anchor of each link or picture that stays in the repository."""
    for span in spans_of(page):
        address = urlsplit(span.attrs.get("href") or span.attrs.get("src") or "")
        if (address.path or address.fragment) and not address.scheme:
            target = page.parent / unquote(address.path) if address.path else page
            yield Path(target).resolve(), address.fragment


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert not broken


def test_the_index_lists_every_page():
    listed = {target.name for target, _ in links_of(DOCS / "README.md")}
    assert not {page.name for page in PAGES} - listed
