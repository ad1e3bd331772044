"""Puts a short list of the workspace's files ahead of the task, so that the model needn't guess at paths."""

import os
import shlex
from bisect import bisect
from itertools import accumulate
from pathlib import Path
from typing import Any

from sprag.core.events import TaskPrefaced
from sprag.core.layer import Layer, NextRun
from sprag.core.run import Run, Setup
from sprag.util.paths import HARNESS_FILES

PREFACE = """The current folder holds: {listing}

Use run_bash for whatever a shell command can do.

Task:"""
EMPTY = "no files yet. Start new paths with ./"
_ROOM = 800  # characters
_THE_HARNESS = {name.lower() for name in HARNESS_FILES}


class Orientation(Layer):
    """Puts the list in the first message, so that the system prompt stays the same and stays cached."""

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        if run.workspace and not run.history.model:
            run.record(TaskPrefaced(text=PREFACE.format(listing=_listing(run.workspace.root) or EMPTY)))
        return await next(run, setup)


def _listing(root: Path) -> str:
    """List files breadth first, opening a folder only if all of it fits. Hidden names are left out, as by `ls`."""
    top = _entries(root, "./")
    shown = top[: bisect(list(accumulate(len(name) + 1 for name in top)), _ROOM)]
    more = f" and {len(top) - len(shown):,} more" if shown != top else ""
    pending = [name for name in shown if name.endswith("/")]
    while pending:
        inside = _entries(root, folder := pending.pop(0))
        opened = [*(name for name in shown if name != folder), *inside]
        if inside and len(" ".join(opened)) < _ROOM:
            shown = opened
            pending += [name for name in inside if name.endswith("/")]
    return " ".join(map(shlex.quote, sorted(shown))) + more


def _entries(root: Path, folder: str) -> list[str]:
    try:
        with os.scandir(root / folder) as found:
            return sorted(
                folder + entry.name + ("/" if entry.is_dir(follow_symlinks=False) else "")
                for entry in found
                if entry.name.isprintable() and not entry.name.startswith(".")
                if entry.name.lower() not in _THE_HARNESS
            )
    except OSError:
        return []
