"""The settings that a run keeps when its own git commands replace or remove their files.

Without this, a `git switch` or a `git stash` would loosen the agent's harness from the next message on.
"""

import os
import stat
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sprag.core.effects import Entry
from sprag.core.layer import Layer, NextRun
from sprag.core.protocols import Journal
from sprag.core.run import Run, Setup
from sprag.errors import RunFailed
from sprag.util.paths import Disk, private_folder, replace_file, run_folder
from sprag.util.text import short_hash, some
from sprag.workspace.checkpoints import objects_of
from sprag.workspace.tree import read_entry
from sprag.workspace.undo import RunChanges

KEPT = "git has changed {paths}. This run keeps the settings that you had before; a new run takes the change."


class BeforeGit(Disk):
    """The disk without what a run's git commands did to it. What the user has changed since is shown as it is.

    `kept` gets the paths for which that has made a difference.
    """

    def __init__(self, journal: Journal, run_id: str) -> None:
        self.kept: set[Path] = set()
        self._journal, self._run_id = journal, run_id
        self._contents: dict[str, bytes] = {}

    def names_in(self, folder: Path) -> list[str]:
        real = self._real(folder)
        below = f"{real}/"
        changed = [Path(path) for path in self._versions if path.startswith(below) and "/" not in path[len(below) :]]
        earlier = [path.name for path in changed if self._earlier(path)]
        through_an_old_link = super().names_in(real) if real != folder else []
        return sorted({*super().names_in(folder), *through_an_old_link, *earlier})

    def to_read(self, path: Path) -> Path:
        if not self._versions:
            return path
        real = self._real(path)
        content = self._content_of(self._earlier(real))
        if content is None and real != Path(os.path.realpath(path)) and real.is_file():
            content = real.read_bytes()
        if content is None:
            return path
        self.kept.add(path)
        copy = private_folder(run_folder(self._run_id) / "settings" / short_hash(path.parent)) / path.name
        replace_file(copy, content)
        return copy

    def is_new(self, path: Path) -> bool:
        return self._is_brought(path) and self._earlier(path) is None

    @cached_property
    def _workspace(self) -> Path:
        run = self._journal.summary(self._run_id)
        assert run and run.workspace  # It has changed files.
        return Path(run.workspace)

    @cached_property
    def _versions(self) -> dict[str, tuple[Entry | None, set[str]]]:
        """For each path that git changed, the user's latest version, and the versions that git has brought since."""
        own: dict[str, Entry | None] = {}
        brought: dict[str, set[str]] = defaultdict(set)
        for change in RunChanges.read(self._journal, self._run_id).since(0):
            if change.by_git:
                path = f"{self._workspace}/{change.name}"
                if _version(change.before) not in brought[path]:
                    own[path] = change.before
                brought[path].add(_version(change.after))
                if _version(change.after) == _version(own[path]):
                    brought[path].clear()
        return {path: (own[path], brought[path]) for path in own if brought[path]}

    def _is_brought(self, path: Path) -> bool:
        return str(path) in self._versions and _version(_entry_at(path)) in self._versions[str(path)][1]

    def _earlier(self, path: Path) -> Entry | None:
        entry = self._versions[str(path)][0] if self._is_brought(path) else None
        return entry if entry and (entry.is_folder or self._content_of(entry) is not None) else None

    def _content_of(self, entry: Entry | None) -> bytes | None:
        if not (entry and entry.blob):
            return None
        if entry.blob not in self._contents:
            with suppress(RunFailed):  # The checkpoints of an old run may have been pruned.
                [self._contents[entry.blob]] = objects_of(self._workspace).contents([entry])
        return self._contents.get(entry.blob)

    def _real(self, path: Path) -> Path:
        """Where the path led, by the links as they were."""
        real = Path(path.anchor)
        for part in path.parts[1:]:
            real /= part
            entry = self._earlier(real)
            if entry is None:
                real = Path(os.path.realpath(real))
            elif stat.S_ISLNK(entry.mode):
                real = Path(os.path.realpath(real.parent / os.fsdecode(self._content_of(entry) or b"")))
        return real


def _version(entry: Entry | None) -> str:
    return "absent" if entry is None else entry.blob or "folder"


def _entry_at(path: Path) -> Entry | None:
    with suppress(OSError):
        mode = path.lstat().st_mode
        return read_entry(path, mode)[0] if stat.S_ISREG(mode) or stat.S_ISLNK(mode) else Entry(mode)
    return None


@dataclass(frozen=True)
class KeptSettings(Layer):
    """Tells the user which files the run doesn't read as they are."""

    disk: BeforeGit

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        if self.disk.kept and run.parent is None:
            run.notify(KEPT.format(paths=some(sorted(os.path.relpath(it, run.files.root) for it in self.disk.kept))))
        return await next(run, setup)
