"""The comment that ties a line of AGENTS.md to its rule."""

import re
from collections.abc import Sequence
from pathlib import Path

from sprag.core.paths import child

MARKER = re.compile(r"<!--\s*sprag:\s*([\w-]+)\s*-->", re.IGNORECASE)


def instructions_file(folder: Path) -> Path | None:
    return child(folder, "AGENTS.md") or child(folder, "CLAUDE.md")


def rule_of(line: str) -> str | None:
    return found[1].lower() if (found := MARKER.search(line)) else None


def without_rules(text: str, ids: Sequence[str]) -> str:
    """The text less those rules' lines, and otherwise the same to the byte."""
    if not ids:
        return text
    mark, text = ("\ufeff", text[1:]) if text.startswith("\ufeff") else ("", text)
    kept = "".join(line for line in re.findall(r"[^\n]*\n|[^\n]+", text) if rule_of(line) not in ids)
    return mark + (kept if text.endswith("\n") else re.sub(r"\r?\n\Z", "", kept))
