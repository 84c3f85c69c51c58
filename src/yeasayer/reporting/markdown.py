"""Render a document as one Markdown page, without figures."""

import re
import textwrap

from yeasayer.reporting.cells import FormattedTable, escape_control_characters
from yeasayer.reporting.document import Block, Document, Figure, Quote
from yeasayer.reporting.markup import escape_markdown, render_markdown_table

_LINE_WIDTH = 100
# Syntax that starts a list, a heading or a rule if wrapping puts it at the start of a line.
_BLOCK_SYNTAX = re.compile(r"^(\d*)([#+=.)-])(?=[\s#=-]|$)", re.MULTILINE)


def render_markdown(document: Document) -> str:
    introduction = [document.subtitle, document.finding, document.next_step, *document.notes]
    parts = [
        f"# {escape_markdown(escape_control_characters(document.title))}",
        *map(_render_block, introduction),
    ]
    for section in document.sections:
        parts.append(f"## {escape_markdown(escape_control_characters(section.title))}")
        parts += map(_render_block, (section.guide, *section.blocks))
    return "\n\n".join(part for part in parts if part) + "\n"


def _render_block(block: Block) -> str:
    if isinstance(block, str):
        text = escape_markdown(escape_control_characters(block))
        wrapped = textwrap.fill(text, _LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
        return _BLOCK_SYNTAX.sub(r"\1\\\2", wrapped)
    if isinstance(block, Quote):
        fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", block.text))])
        text = escape_control_characters(block.text)
        return f"{_render_block(block.label)}\n\n{fence}text\n{text}\n{fence}".lstrip()
    return (
        ""
        if isinstance(block, Figure)
        else render_markdown_table(FormattedTable.from_block(block)).rstrip()
    )
