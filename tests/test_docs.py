"""The manual's links lead somewhere, and its flags exist."""

import io
import re
from contextlib import redirect_stdout, suppress
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from foveal.cli import COMMANDS, main
from tests.support import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", *sorted(DOCS.glob("*.md"))]

FLAG = re.compile(r"(?<!\S)--[a-z][\w.-]*")
# Docker's, Slurm's, the original repositories', and that of the example task.
FOREIGN_FLAGS = {
    *("--shm-size", "--cpus-per-task", "--cfg", "--if_nan2num", "--attn-only"),
    "--keypoints.field",
}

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
            yield target.resolve(), address.fragment


def code_of(page):
    """Inline code, and the lines of shell blocks without their comments."""
    yield from (span.content for span in spans_of(page) if span.type == "code_inline")
    for block in blocks_of(page):
        if block.type == "fence" and block.info == "sh":
            lines = block.content.replace("\\\n", " ").splitlines()
            yield from (line.partition(" # ")[0] for line in lines)


@cache
def flags_of(command):
    with redirect_stdout(io.StringIO()) as out, suppress(SystemExit):
        main([command, "--help", "all"])
    labels = re.findall(r"(?m)^  (--\S+(?: --\S+)?)", out.getvalue())
    return {"--help", *FLAG.findall(" ".join(labels))}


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


@each_page
def test_commands_exist_and_take_their_flags(page):
    for code in code_of(page):
        for command, rest in re.findall(r"(?:^|[ /])foveal ([a-z]+)([^|&;]*)", code):
            assert command in COMMANDS, code
            assert set(FLAG.findall(rest.partition(" -- ")[0])) <= flags_of(command), code


@each_page
def test_flags_in_the_text_exist(page):
    anywhere = FOREIGN_FLAGS.union(*map(flags_of, COMMANDS))
    for code in code_of(page):
        first = code.partition(" ")[0]
        if FLAG.match(first):
            assert set(FLAG.findall(code)) <= anywhere, code
        elif first in COMMANDS:  # As in `predict --top-k 3`.
            assert set(FLAG.findall(code)) <= flags_of(first), code
