"""Parse the README and the Markdown pages under docs/."""

import re
import shlex
from contextlib import suppress
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def parse_page(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def find_inline_tokens(page, *token_types):
    children = (child for token in parse_page(page) for child in token.children or ())
    return [child for child in children if child.type in token_types]


def iter_code_blocks(page):
    """Yield the first line number, the language and the text of each code block.

    A block that starts with a command is reported as "sh" whatever its tag, so that it is tested.
    """
    for token in parse_page(page):
        if token.type in ("fence", "code_block"):
            is_script = re.match(r"(yeasayer|python|make) [-\w]", token.content)
            yield token.map[0] + 2, "sh" if is_script else token.info, token.content


def split_commands(script):
    """Yield the arguments of each command, which may continue after a backslash or in quotes."""
    pending = ""
    for line in script.replace("\\\n", " ").splitlines(keepends=True):
        pending += line
        with suppress(ValueError):
            arguments, pending = shlex.split(pending, comments=True), ""
            if arguments:
                yield arguments
    assert not pending, f"Unclosed quote in: {pending}"


def get_anchors(page):
    """Return the anchors that GitHub generates from the headings of `page`."""
    tokens = parse_page(page)
    headings = [tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open"]
    titles = ["".join(child.content for child in heading.children) for heading in headings]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
