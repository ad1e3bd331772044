"""Reading the items of an AGENTS.md, and the comments that tie them to rules."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

MARKER = re.compile(r"<!--\s*sprag:\s*([\w-]+)\s*-->", re.IGNORECASE)
_ENDS_A_SENTENCE = re.compile(r"[.!?:|][*_)`\s]*$")
_STARTS_ANEW = re.compile(r"\s*(>\s*)*([A-Z|]|\*\*|[^\w\s`(\[\"'])")


@dataclass(frozen=True)
class Item:
    """A list item's own text, a heading, or a line of prose with its wrapped rest. `lines` count from 0.

    `context` has the headings above it, then the lines that lead into its list. `code` is the block that follows it.
    """

    lines: range
    text: str
    advice: str
    rules: tuple[str, ...]
    is_heading: bool = False
    context: tuple[str, ...] = ()
    code: str = ""
    code_lines: range = range(0)

    @property
    def leads_in(self) -> bool:
        """Whether what follows it belongs to it."""
        return self.is_heading or self.advice.rstrip("*_").endswith(":")


def items(text: str) -> list[Item]:
    """Each item outside code blocks. A wrapped item is one; the items nested in it are others."""
    from markdown_it import MarkdownIt

    lines, found = _lines(text), list[Item]()
    body = re.sub(r"(?s)\A---\r?\n.*?\n---(?=\r?\n)", lambda it: re.sub(r"[^\r\n]", "", it[0]), "".join(lines))
    # Indented code is off, so that a list under a heading may be indented as far as its author likes.
    tokens = MarkdownIt().disable(["inline", "code"]).parse(body)
    headings: dict[str, str] = {}
    leads: list[str] = []
    for index, token in enumerate(tokens):
        if token.type.endswith("list_open"):
            is_led = found and (leads or (found[-1].leads_in and not found[-1].is_heading))
            leads.append(found[-1].advice if is_led else "")
        elif token.type.endswith("list_close"):
            leads.pop()
        elif token.type == "fence" and token.map and found and not found[-1].code:
            found[-1] = replace(found[-1], code=token.content, code_lines=range(*token.map))
        elif token.type in ("inline", "html_block") and token.map:
            contents, first = token.content.removesuffix("\n").split("\n"), token.map[0]
            level = tokens[index - 1].tag if tokens[index - 1].type == "heading_open" else ""
            headings = {tag: words for tag, words in headings.items() if not level or tag < level}
            is_listed = token.type == "inline" and tokens[index - 2].type == "list_item_open"
            context = (*headings.values(), *filter(None, leads))
            for span in _spans(lines[first : first + len(contents)], is_listed=is_listed):
                item = _item(lines, range(first + span.start, first + span.stop), contents[span.start : span.stop])
                if token.type == "inline" or item.rules:
                    found.append(replace(item, is_heading=bool(level), context=context))
            headings |= {level: found[-1].advice} if level and found else {}
    return found


def _lines(text: str) -> list[str]:
    return re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text.removeprefix("\ufeff"))


def _spans(paragraph: Sequence[str], *, is_listed: bool) -> Iterator[range]:
    """Markdown lets an item run on into unindented text, but a marker ends a rule. Prose is cut between sentences."""
    start = 0
    for count, (line, following) in enumerate(pairwise(paragraph), start=1):
        if is_listed and start == 0:
            ends = bool(MARKER.search(line)) and not following[0].isspace()
        else:
            ends = bool(MARKER.search(line) or _ENDS_A_SENTENCE.search(line) or _STARTS_ANEW.match(following))
        if ends:
            yield range(start, count)
            start = count
    yield range(start, len(paragraph))


def _item(lines: Sequence[str], span: range, contents: Sequence[str]) -> Item:
    text = "".join(lines[span.start : span.stop])
    advice = " ".join(MARKER.sub("", " ".join(contents)).split())
    return Item(span, text, advice, tuple(id.lower() for id in MARKER.findall(text)))


def with_marker(text: str, index: int, id: str) -> str:
    """The text with a rule's marker at the end of one line, and otherwise the same to the byte."""
    lines = _lines(text)
    words = lines[index].rstrip("\r\n")
    lines[index] = f"{words} <!-- sprag:{id} -->{lines[index][len(words) :]}"
    return _like(text, "".join(lines))


def without_marker(text: str, id: str) -> str:
    return re.sub(f" ?{MARKER.pattern}", lambda it: "" if it[1].lower() == id else it[0], text, flags=re.IGNORECASE)


def without_rules(text: str, ids: Sequence[str]) -> str:
    """The text without those rules' lines, and otherwise the same to the byte.

    The code block after a line goes too if the line leads into it, since that is where its commands are.
    """
    if not any(id.lower() in ids for id in MARKER.findall(text)):
        return text
    marked = [item for item in items(text) if not set(item.rules).isdisjoint(ids)]
    leading = [item for item in marked if item.leads_in]
    dropped = {number for item in marked for number in item.lines} | {it for item in leading for it in item.code_lines}
    kept = "".join(line for number, line in enumerate(_lines(text)) if number not in dropped)
    if not text.endswith("\n"):
        kept = re.sub(r"\r?\n\Z", "", kept)
    return _like(text, kept)


def _like(original: str, text: str) -> str:
    return f"\ufeff{text}" if original.startswith("\ufeff") else text
