"""Replacing text in a file while leaving every other byte as it was."""

import difflib
import os
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path

from sprag.errors import ToolError
from sprag.util.paths import replace_file

_BOM = "\ufeff"
_NEWLINE = re.compile(r"\r\n|\n")


def replace_text(text: str, old: str, new: str, *, everywhere: bool) -> tuple[str, str]:
    """The new text, and the lines where it changed. A newline in `old` matches either kind."""
    old, new = (old.removeprefix(_BOM), new.removeprefix(_BOM)) if text.startswith(_BOM) else (old, new)
    if not old or old == new:
        raise ToolError("Nothing was changed: `old` must be text from the file, and differ from `new`.")
    pattern = re.compile(r"\r?\n".join(map(re.escape, _NEWLINE.split(old))))
    first = pattern.search(text)
    if first is None:
        raise ToolError(f"Nothing was changed: `old` doesn't occur in the file.{nearest(text, old)}")
    # Occurrences may overlap, as `aa` does in `aaa`.
    ahead = rf"(?<!\r)(?={pattern.pattern})|(?<=\r)(?!\n)(?={pattern.pattern})"
    starts = [found.start() for found in re.finditer(ahead, text)]
    numbers = ", ".join(str(text.count("\n", 0, start) + 1) for start in starts[:20])
    if len(starts) > 1 and not everywhere:
        raise ToolError(
            f"Nothing was changed: `old` occurs {len(starts)} times, at lines {numbers}. "
            "Include more of the text around it, or set replace_all."
        )
    replaced = pattern.sub(lambda found: _with_newlines(new, found, text), text)
    return replaced, f"line {numbers}" if len(starts) == 1 else f"lines {numbers}"


def _with_newlines(new: str, found: re.Match[str], text: str) -> str:
    """Give new lines the endings of those that they replace, and further ones that of the nearest line."""
    usual = _NEWLINE.search(text, found.start()) or _NEWLINE.search(text)
    endings = iter(_NEWLINE.findall(found[0]))
    return _NEWLINE.sub(lambda own: next(endings, usual[0] if usual else own[0]), new)


def nearest(text: str, old: str) -> str:
    """What to tell a model that looked for `old` in vain."""
    lines = _NEWLINE.split(text.removeprefix(_BOM))[:20_000]
    wanted = old.strip().splitlines() or [""]
    stripped = [line.strip()[:200] for line in lines]
    close = difflib.get_close_matches(wanted[0].strip()[:200], stripped, n=1, cutoff=0.3)
    if not close:
        return " Read the file again."
    start = stripped.index(close[0])
    shown = "\n".join(line[:500] for line in lines[start : start + min(len(wanted), 30)])
    unseen = [it for it in dict.fromkeys(shown) if it not in old and not it.isascii() and not it.isprintable()]
    names = ", ".join(f"U+{ord(it):04X} {unicodedata.name(it, 'invisible')}" for it in unseen[:5])
    return f" The nearest text is at line {start + 1}{f', and has an invisible {names}' if names else ''}:\n{shown}"


def rewrite(path: Path, change: Callable[[str], str]) -> None:
    """Change the text of one of the user's files. `change` is given it as it is, with any BOM and CRLF."""
    before = path.read_bytes().decode(errors="surrogateescape") if path.exists() else ""
    after = change(before).encode(errors="surrogateescape")
    # Replacing the file would part it from its hard links, and get round its being read-only.
    if path.exists() and (path.stat().st_nlink > 1 or not os.access(path, os.W_OK)):
        path.write_bytes(after)
    else:
        replace_file(path, after)


def in_style_of(before: str, content: str) -> str:
    """Give new content the old file's byte order mark and CRLF, which the model was never shown."""
    if "\r" not in content and 0 < before.count("\r\n") == before.count("\n"):
        content = content.replace("\n", "\r\n")
    return _BOM + content.removeprefix(_BOM) if before.startswith(_BOM) else content
