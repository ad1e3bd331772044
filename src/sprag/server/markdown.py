"""A model's answer as a tree of elements for the dashboard. It has no attributes, so nothing in it can act or load."""

import json
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from sprag.journal.feed import Row

_LONGEST = 100_000
# Links and images stay as they were typed.
_parser = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_parser.disable(["link", "image", "autolink", "reference"])


def with_markdown(row: Row) -> Row:
    """Give an event that holds an answer a `markdown` field: a list of texts and of [tag, children...]."""
    if row.type not in ("replied", "run_ended"):
        return row
    event = json.loads(row.json)
    text = event["reply"]["text"] if row.type == "replied" else event.get("output")
    if not (isinstance(text, str) and 0 < len(text) <= _LONGEST):
        return row
    return row._replace(json=json.dumps(event | {"markdown": _children(SyntaxTreeNode(_parser.parse(text)))}))


def _children(parent: SyntaxTreeNode) -> list[Any]:
    found: list[Any] = []
    for node in parent.children:
        if node.type == "text":
            found.append(node.content)
        elif node.type in ("softbreak", "hardbreak"):
            found.append(["br"])
        elif node.type in ("fence", "code_block", "code_inline"):
            found.append(["code" if node.type == "code_inline" else "pre", node.content])
        elif node.type == "inline" or node.hidden:
            found += _children(node)
        elif node.type == "ordered_list":
            found.append(["ol", int(node.attrs.get("start", 1)), *_children(node)])
        else:
            found.append([node.tag, *_children(node)])
    return found
