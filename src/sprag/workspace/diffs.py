"""Changes with their contents: as a diff for people, as texts for guards, and as a patch for cases."""

import base64
import difflib
import os
import stat
import string
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from sprag.core.effects import Change, Entry, FileEffect, to_files
from sprag.util.text import as_text
from sprag.workspace.boundary import is_secret
from sprag.workspace.objects import quoted
from sprag.workspace.tree import Blobs, with_contents

_LARGEST_SHOWN = 8_000_000


@dataclass(frozen=True)
class FileDiff:
    path: str
    status: Literal["added", "deleted", "modified"]
    diff: str


def diffs(blobs: Blobs, changes: Sequence[Change], shown: range | None = None) -> Iterator[FileDiff]:
    """The changes for a person to read. Secret, binary and large files are only named, as are those not `shown`."""
    listed = worth_listing(changes)
    shown = range(len(listed)) if shown is None else shown
    contents = with_contents(listed[shown.start : shown.stop], blobs)
    for position, change in enumerate(listed):
        _, before, after = next(contents) if position in shown else (change, b"", b"")
        if position not in shown:
            body = f"Not shown: this page has no room for more diffs. Ask again with offset={position}\n"
        else:
            body = why_not_shown(change, before, after) or _hunks(change, before, after, context=3)
        status: Literal["added", "deleted", "modified"]
        status = "added" if change.before is None else "deleted" if change.after is None else "modified"
        yield FileDiff(change.path, status, _header(change) + body)


def worth_listing(changes: Sequence[Change]) -> list[Change]:
    return [change for change in changes if not (change.of_a_folder and change.reversible)]


def why_not_shown(change: Change, before: bytes, after: bytes) -> str:
    """A line to show in place of a change's contents, if they are not for a person to read."""
    if any(entry and entry.skipped for entry in (change.before, change.after)):
        return "Not shown: it is too large, or left out of checkpoints, or someone else changed it too\n"
    if is_secret(change.path):
        return "Not shown: it holds secrets\n"
    if before != after and (b"\0" in before + after or len(before) + len(after) > _LARGEST_SHOWN):
        return f"Binary or large file: {len(before):,} bytes before, {len(after):,} after\n"
    return ""


def texts_of(changes: Sequence[Change], blobs: Blobs) -> Iterator[FileEffect]:
    """The changes to files for guards to read, with their whole texts. A binary file's text is only its hash."""

    def text(entry: Entry | None, data: bytes) -> str | None:
        if entry is None:
            return None
        return f"\0{entry.blob}" if b"\0" in data[:8000] else as_text(data)

    for change, before, after in with_contents(to_files(changes), blobs):
        yield FileEffect(change.path, text(change.before, before), text(change.after, after))


def patch(blobs: Blobs, changes: Sequence[Change]) -> bytes:
    """The changes for `git apply --unidiff-zero`. With no context, a patch holds nothing but what changed."""
    pieces = []
    for change, before, after in with_contents(changes, blobs):
        is_binary = before != after and b"\0" in before + after
        pieces += [_header(change), _binary(change, after) if is_binary else _hunks(change, before, after, context=0)]
    return "".join(pieces).encode(errors="surrogateescape")


def _header(change: Change) -> str:
    header = f"diff --git {_name('a', change)} {_name('b', change)}\n"
    if change.before is None:
        return f"{header}new file mode {_mode(change.after)}\n"
    if change.after is None:
        return f"{header}deleted file mode {_mode(change.before)}\n"
    if change.before.mode != change.after.mode:
        return f"{header}old mode {_mode(change.before)}\nnew mode {_mode(change.after)}\n"
    return header


def _name(side: str, change: Change) -> str:
    name = f"{side}/{change.name}"
    in_quotes = os.fsdecode(quoted(name))
    return name if in_quotes == f'"{name}"' else in_quotes


def _mode(entry: Entry | None) -> str:
    return "120000" if entry and stat.S_ISLNK(entry.mode) else f"{entry.mode if entry else 0:06o}"


def _hunks(change: Change, before: bytes, after: bytes, *, context: int) -> str:
    names = (_name("a", change) if change.before else "/dev/null", _name("b", change) if change.after else "/dev/null")
    lines = difflib.unified_diff(_split(before), _split(after), *names, n=context)
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def _binary(change: Change, data: bytes) -> str:
    """The whole new file, compressed, in lines of base 85 that each start with a letter for their length."""
    old, new = (entry.blob if entry else "0" * 40 for entry in (change.before, change.after))
    letters, packed = string.ascii_uppercase + string.ascii_lowercase, zlib.compress(data)
    chunks = (packed[start : start + len(letters)] for start in range(0, len(packed), len(letters)))
    lines = "".join(f"{letters[len(chunk) - 1]}{base64.b85encode(chunk, pad=True).decode()}\n" for chunk in chunks)
    return f"index {old}..{new}\nGIT binary patch\nliteral {len(data)}\n{lines}\n"


def _split(data: bytes) -> list[str]:
    lines = [f"{line}\n" for line in data.decode(errors="surrogateescape").split("\n")]
    return [*lines[:-1], lines[-1][:-1]] if lines[-1] != "\n" else lines[:-1]
