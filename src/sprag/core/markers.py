"""The comment that ties a line of AGENTS.md to its rule."""

import re
from collections.abc import Sequence
from pathlib import Path

from sprag.core.paths import child

BULLET = re.compile(r"[ \t]*([-*+]|\d+[.)])[ \t]+")
MARKER = re.compile(r"<!--\s*sprag:\s*([\w-]+)\s*-->", re.IGNORECASE)


def instructions_file(folder: Path) -> Path | None:
    return child(folder, "AGENTS.md") or child(folder, "CLAUDE.md")


def rule_of(line: str) -> str | None:
    return found[1].lower() if (found := MARKER.search(line)) else None


def items(text: str) -> list[str]:
    """The text in pieces: a line each, except that a list item which was wrapped stays together."""
    pieces: list[str] = []
    for line in re.findall(r"[^\n]*\n|[^\n]+", text):
        last = pieces[-1] if pieces else ""
        is_plain = line.strip() and not (BULLET.match(line) or line.lstrip().startswith(("#", "```")))
        if is_plain and BULLET.match(last) and (line[0] in " \t" or not rule_of(last)):
            pieces[-1] += line
        else:
            pieces.append(line)
    return pieces


def without_rules(text: str, ids: Sequence[str]) -> str:
    """The text less those rules' lines, and otherwise the same to the byte."""
    if not ids:
        return text
    mark, text = ("\ufeff", text[1:]) if text.startswith("\ufeff") else ("", text)
    kept = "".join(item for item in items(text) if rule_of(item) not in ids)
    return mark + (kept if text.endswith("\n") else re.sub(r"\r?\n\Z", "", kept))
