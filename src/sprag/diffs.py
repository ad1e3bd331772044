"""Changes as a unified diff."""

import difflib
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sprag.core.batches import batched
from sprag.core.files import Change, Contents, Entry
from sprag.workspace.boundary import is_secret

_LARGEST_SHOWN = 1_000_000
_FILES_AT_ONCE = 50


@dataclass(frozen=True)
class FileDiff:
    path: str
    status: Literal["added", "deleted", "modified"]
    diff: str


def diffs(store: Contents, changes: Sequence[Change]) -> Iterator[FileDiff]:
    shown = [change for change in changes if not (change.of_a_folder and change.reversible)]
    for batch in batched(shown, _FILES_AT_ONCE):
        contents = iter(store.contents([side for change in batch for side in (change.before, change.after)]))
        for change in batch:
            status: Literal["added", "deleted", "modified"]
            status = "added" if change.before is None else "deleted" if change.after is None else "modified"
            yield FileDiff(change.path, status, "".join(_lines(change, next(contents), next(contents))))


def _lines(change: Change, before: bytes, after: bytes) -> Iterator[str]:
    path = change.path
    yield f"diff --git a/{path} b/{path}\n"
    if change.before and change.after and change.before.mode != change.after.mode:
        yield f"old mode {_mode(change.before)}\nnew mode {_mode(change.after)}\n"
    elif not (change.before and change.after):
        yield f"{'new' if change.after else 'deleted'} file mode {_mode(change.after or change.before)}\n"
    if any(entry and entry.skipped for entry in (change.before, change.after)):
        yield "Not shown: checkpoints hold no copy of it\n"
    elif is_secret(Path(path).name):
        yield "Not shown: it holds secrets\n"
    elif before != after and (b"\0" in before + after or len(before) + len(after) > _LARGEST_SHOWN):
        yield f"Binary or large file: {len(before):,} bytes before, {len(after):,} after\n"
    else:
        names = (f"a/{path}" if change.before else "/dev/null", f"b/{path}" if change.after else "/dev/null")
        for line in difflib.unified_diff(_split(before), _split(after), *names):
            yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _split(data: bytes) -> list[str]:
    lines = [f"{line}\n" for line in data.decode(errors="surrogateescape").split("\n")]
    return [*lines[:-1], lines[-1][:-1]] if lines[-1] != "\n" else lines[:-1]


def _mode(entry: Entry | None) -> str:
    return "120000" if entry and stat.S_ISLNK(entry.mode) else f"{entry.mode if entry else 0:06o}"
