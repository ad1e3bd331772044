"""What a call does to files, as guards see it: known from checkpoints, or foreseen from its arguments."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from sprag.core.batches import batched
from sprag.core.edits import replace_text
from sprag.core.errors import ToolError
from sprag.core.files import Change
from sprag.core.writes import written_files

FILE_TOOLS = ("write_file", "edit_file")
_WORD = re.compile(r"\w+")
_COMMENT = re.compile(r"\s*(#(?![a-z!\[])|//|/\*|\* |-- |<!--)")
_TEXTS_AT_ONCE = 200


@dataclass(frozen=True)
class FileEffect:
    """A file's text before and after. None means that there was no such file."""

    path: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class Effect:
    """One call and the files that it changes, relative to the project."""

    tool: str
    input: dict[str, Any] = field(default_factory=dict)
    files: Sequence[FileEffect] = ()

    @property
    def command(self) -> str:
        command = self.input.get("command") if self.tool == "run_bash" else None
        return command if isinstance(command, str) else ""


Reader = Callable[[str], str | None]


def foreseen(tool: str, input: dict[str, Any], workspace: Path, project: Path, read: Reader | None = None) -> Effect:
    """What a call would change. `read` gives a file's present text; without it, only the arguments are known."""

    def relative(path: str) -> str:
        return os.path.relpath(os.path.realpath(workspace / path.replace("\0", "")), project)

    files = []
    path, text = input.get("path"), input.get("content" if tool == "write_file" else "new")
    if tool == "run_bash" and isinstance(input.get("command"), str):
        for name, before, after in dict.fromkeys(written_files(input["command"])):
            names = _files_at(workspace, name) if read and after is None else []
            files += [FileEffect(relative(each), before, after) for each in names or [name]]
    elif tool in FILE_TOOLS and isinstance(path, str) and isinstance(text, str):
        before = read(path) if read else None
        try:
            if tool == "edit_file" and read is None:
                before = str(input.get("old"))
            elif tool == "edit_file":
                text = replace_text(
                    before or "", str(input.get("old")), text, everywhere=bool(input.get("replace_all"))
                )[0]
            files = [FileEffect(relative(path), before, text)]
        except ToolError:
            pass
    return Effect(tool, input, [file for file in files if not file.path.startswith("../")])


def _files_at(workspace: Path, pattern: str) -> list[str]:
    """What `rm -r` would find there today."""
    inside = (
        name
        for end in ("", "/**")
        for name in glob.iglob(pattern.replace("\0", "") + end, root_dir=workspace, recursive=True)
    )
    return [name for name in islice(inside, 5000) if not (workspace / name).is_dir()]


def reader(workspace: Path) -> Reader:
    def read(path: str) -> str | None:
        return as_text((workspace / path).read_bytes()) if os.path.isfile(workspace / path) else None

    return read


def as_text(data: bytes) -> str:
    return data.decode("utf-8-sig", errors="replace")


def recorded(changes: Sequence[Change], contents: Callable[..., list[bytes]], prefix: str) -> Iterator[FileEffect]:
    """Changes with their texts. `prefix` is the workspace's path within the project."""
    files = [change for change in changes if not change.of_a_folder]
    for batch in batched(files, _TEXTS_AT_ONCE):
        texts = map(as_text, contents([side for change in batch for side in (change.before, change.after)]))
        for change, before, after in zip(batch, texts, texts, strict=True):
            path = os.path.normpath(os.path.join(prefix, change.path))
            yield FileEffect(path, before if change.before else None, after if change.after else None)


def added_lines(files: Sequence[FileEffect], count: Callable[[str], int]) -> Iterator[tuple[str, str]]:
    """Each new line in which `count` finds something, with its file. One that moved or was reformatted isn't new."""
    removed: list[str] = []
    added: list[tuple[str, str]] = []
    for file in files:
        before, after = (file.before or "").splitlines(), (file.after or "").splitlines()
        removed += only_in(before, after)
        added += [(file.path, line) for line in only_in(after, before) if count(line)]
    if not added:
        return
    moved = Counter(line.strip() for line in removed)
    code = [line for line in removed if not _COMMENT.match(line)]
    # A formatter splits, joins and sorts, but brings in no new word, and leaves no more matches than there were.
    words, spare = {word for line in code for word in _WORD.findall(line)}, sum(map(count, code))
    for path, line in sorted(added, key=lambda item: not moved[item[1].strip()]):
        if _COMMENT.match(line) and moved[line.strip()]:
            moved[line.strip()] -= 1
        elif spare >= count(line) and words.issuperset(_WORD.findall(line)):
            spare -= count(line)
        else:
            yield path, line


def only_in(lines: Sequence[str], others: Sequence[str]) -> list[str]:
    unmatched, found = Counter(others), []
    for line in lines:
        unmatched[line] -= 1
        if unmatched[line] < 0:
            found.append(line)
    return found
