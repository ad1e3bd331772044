"""Reading the items of an AGENTS.md, and the comments that tie them to rules."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

MARKER = re.compile(r"<!--\s*sprag:\s*([\w-]+)\s*-->", re.IGNORECASE)


@dataclass(frozen=True)
class Item:
    """A list item's own text, or any other line with a marker. `lines` are its indexes, counted from 0."""

    lines: range
    text: str
    advice: str
    rule: str | None


def items(text: str) -> Iterator[Item]:
    """Each item outside code blocks. A wrapped item is one; the items nested in it are others."""
    from markdown_it import MarkdownIt

    lines = _lines(text)
    # Indented code is off, so that a list under a heading may be indented as far as its author likes.
    tokens = MarkdownIt().disable(["inline", "code"]).parse(text.removeprefix("\ufeff"))
    for index, token in enumerate(tokens):
        if token.type not in ("inline", "html_block") or token.map is None:
            continue
        first, end = token.map
        contents = token.content.removesuffix("\n").split("\n")
        if token.type == "inline" and tokens[index - 2].type == "list_item_open":
            own = _own_lines(lines[first:end])
            yield _item(lines, range(first, first + own), contents[:own])
            first, contents = first + own, contents[own:]
        for number, content in enumerate(contents, start=first):
            if MARKER.search(content):
                yield _item(lines, range(number, number + 1), [content])


def _lines(text: str) -> list[str]:
    return re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text.removeprefix("\ufeff"))


def _own_lines(paragraph: Sequence[str]) -> int:
    """How many lines are the item's. Markdown lets it run on into unindented text, but a marker ends a rule."""
    for count, (line, following) in enumerate(pairwise(paragraph), start=1):
        if MARKER.search(line) and not following[0].isspace():
            return count
    return len(paragraph)


def _item(lines: Sequence[str], span: range, contents: Sequence[str]) -> Item:
    text = "".join(lines[span.start : span.stop])
    marker = MARKER.search(text)
    advice = " ".join(MARKER.sub("", " ".join(contents)).split())
    return Item(span, text, advice, marker[1].lower() if marker else None)


def without_rules(text: str, ids: Sequence[str]) -> str:
    """The text without those rules' lines, and otherwise the same to the byte."""
    if not any(id.lower() in ids for id in MARKER.findall(text)):
        return text
    dropped = {number for item in items(text) if item.rule in ids for number in item.lines}
    kept = "".join(line for number, line in enumerate(_lines(text)) if number not in dropped)
    if not text.endswith("\n"):
        kept = re.sub(r"\r?\n\Z", "", kept)
    return "\ufeff" + kept if text.startswith("\ufeff") else kept
