"""The tools that read and write files."""

import asyncio
import difflib
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from sprag.core.effects import of_edit
from sprag.core.messages import Call, Text, ToolResult
from sprag.core.run import SMALL_RESULT, Run
from sprag.core.tool import Tool, tool
from sprag.errors import ToolError
from sprag.media import LARGEST_FILE, MOST_PAGES, is_media, stored
from sprag.tools.effects import EDIT, WRITE
from sprag.tools.seen import is_news, seen
from sprag.util.edits import in_style_of, replace_text
from sprag.util.text import MASK, counted
from sprag.workspace.boundary import READ, OutOfReach
from sprag.workspace.denials import repository_around

CHANGED_MEANWHILE = (
    "{path} was not written, because it has changed since you last saw it, and that change would be lost. "
    "Read all of it with read_file, then write it again or use edit_file."
)
_GOES_ON = re.compile(r"\[The file goes on\. .*\]$")
LONGEST_LINE = 4_000
LARGEST_EDIT = 50_000_000

Positive = Annotated[int, Field(ge=1)]


@tool(read_only=True)
async def read_file(
    run: Run, call: Call, path: str, offset: Annotated[int, Field(ge=0)] = 1, limit: Positive = 2000
) -> ToolResult:
    """Read a text file, an image or a PDF. Each line of text comes after its number and a tab.

    Args:
        offset: The first line, or page of a PDF, counted from 1.
        limit: How many.
    """
    try:
        real = _existing(run.files.locate(path, call=call), path)
    except OutOfReach as error:
        other = repository_around(error.path, run.files.root)
        return ToolResult(str(error), is_error=True, wanted=(f"{READ}{other}",) if other else ())
    with real.open("rb") as file:
        if is_media(start := file.read(64)):
            data, pages = start + file.read(LARGEST_FILE), min(limit, MOST_PAGES)
            media = await asyncio.to_thread(stored, run.journal, path, data, first_page=max(offset, 1), pages=pages)
            return ToolResult((Text(""), media))
    room = await run.room_for_a_result() if real.stat().st_size > SMALL_RESULT else SMALL_RESULT

    content = await asyncio.to_thread(real.read_bytes) if real.stat().st_size <= LARGEST_EDIT else None
    page = await asyncio.to_thread(_page, run, real, path, offset, limit, room - 100)
    if content is None:
        return ToolResult(page)
    # A change is seen by reading the whole file, or the last page of one that takes several.
    is_whole = not _GOES_ON.search(page[-80:]) and (
        offset <= 1 or _numbered_size(content) > room - 100 or offset > 2000
    )
    return ToolResult(page, seen=seen(run, real, content) if is_whole or not is_news(run, real, content) else None)


def _numbered_size(content: bytes) -> int:
    return len(content) + sum(len(str(number)) + 1 for number in range(1, min(content.count(b"\n"), 2000) + 2))


def _page(run: Run, real: Path, path: str, offset: int, limit: int, room: int) -> str:
    longest = min(LONGEST_LINE, room // 2)
    lines: list[str] = []
    size = number = 0
    with real.open(encoding="utf-8-sig", errors="replace") as file:
        while line := file.readline(1 << 20):
            number += 1
            if "\0" in line:
                raise ToolError(f"{path} is a binary file of {real.stat().st_size:,} bytes. Inspect it with run_bash.")
            rest = line
            while rest and not rest.endswith("\n"):
                rest = file.readline(1 << 20)
            if number < offset:
                continue
            if len(line) > longest:
                line = f"{run.mask(line)[:longest]}[... the line goes on; see the rest with run_bash]\n"
            line = f"{number}\t{line}"
            if len(lines) == limit or size + len(line) > room:
                return f"{''.join(lines)}[The file goes on. Read again with offset={number}.]"
            lines.append(line)
            size += len(line)
    if not lines and number:
        raise ToolError(f"{path} has only {number} lines.")
    return "".join(lines) or f"({path} is empty.)"


def _write_file(run: Run, call: Call, path: str, content: str) -> ToolResult:
    """Create a new file and its folders, or overwrite all of a file."""
    real = run.files.locate(path, write=True, call=call)
    before = _text(real, path) if real.is_file() else None
    if before and before != content and is_news(run, real, _bytes(before)):
        raise ToolError(CHANGED_MEANWHILE.format(path=path))
    saved = _save(run, call, path, before or "", in_style_of(before, content) if before else content)
    done = "Created" if before is None else "Replaced"
    text = f"{done} {path} ({counted(len(content.splitlines()), 'line')})."
    return ToolResult(text, changed=_changed(run, real), seen=seen(run, real, saved))


def _edit_file(run: Run, call: Call, path: str, old: str, new: str, replace_all: bool = False) -> ToolResult:
    """Replace exact text in a file. `old` must occur once, unless `replace_all` is true."""
    real = _existing(run.files.locate(path, write=True, call=call), path)
    before = _text(real, path)
    if "\0" in before:
        raise ToolError(f"{path} is a binary or UTF-16 file. Change it with run_bash.")
    after, lines = replace_text(before, old, new, everywhere=replace_all)
    # An edit shows the model nothing of the rest of the file.
    knows_the_rest = not is_news(run, real, _bytes(before))
    saved = _save(run, call, path, before, after)
    version = seen(run, real, saved if knows_the_rest else b"")
    return ToolResult(f"Edited {path} at {lines}.", changed=_changed(run, real), seen=version)


write_file = replace(Tool.from_function(_write_file, name=WRITE), describe=of_edit)
edit_file = replace(Tool.from_function(_edit_file, name=EDIT), describe=of_edit)


def _existing(real: Path, path: str) -> Path:
    if real.is_dir():
        raise ToolError(f"{path} is a folder. It holds: {', '.join(sorted(os.listdir(real))[:100]) or 'nothing'}.")
    if not real.exists():
        similar = difflib.get_close_matches(real.name, os.listdir(real.parent)) if real.parent.is_dir() else []
        raise ToolError(f"{path} doesn't exist." + (f" Similar names there: {', '.join(similar)}." if similar else ""))
    if not real.is_file():
        raise ToolError(f"{path} is not a regular file.")
    return real


def _text(real: Path, path: str) -> str:
    """A file's text. Bytes that aren't UTF-8 pass through unchanged."""
    if real.stat().st_size > LARGEST_EDIT:
        raise ToolError(f"{path} is over {LARGEST_EDIT:,} bytes. Change it with run_bash.")
    return real.read_bytes().decode(errors="surrogateescape")


def _save(run: Run, call: Call, path: str, before: str, after: str) -> bytes:
    if after.count(MASK) > before.count(MASK):
        raise ToolError(f"{MASK} stands for a value that you can't see. Use edit_file on the text around it.")
    run.files.write(path, content := _bytes(after), call)
    return content


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _changed(run: Run, real: Path) -> tuple[str, ...]:
    return (str(real.relative_to(run.files.root)),) if real.is_relative_to(run.files.root) else ()
