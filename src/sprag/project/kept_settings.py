"""The settings that a run keeps when its own git commands replace or remove their files.

Without this, a `git switch` or a `git stash` would loosen the agent's harness from the next message on.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sprag.core.effects import Change, Entry
from sprag.core.layer import Layer, NextRun
from sprag.core.protocols import Journal
from sprag.core.run import Run, Setup
from sprag.util.paths import matcher, private_folder, replace_file, run_folder
from sprag.util.text import some
from sprag.workspace.checkpoints import objects_of
from sprag.workspace.tree import read_entry
from sprag.workspace.undo import RunChanges

_SETTINGS_FILES = ["sprag.toml", "**/rules/*.toml", "settings.json", "settings.local.json"]
KEPT = "git has changed {paths}. This run keeps what was there before, until you edit that. A new run takes the change."


def kept_settings(journal: Journal, run_id: str) -> dict[Path, Path]:
    """For each settings file that is as the run's git left it, a copy of what it held before."""
    run = journal.summary(run_id)
    if not (run and run.workspace):
        return {}
    root, is_a_setting = Path(run.workspace), matcher(_SETTINGS_FILES).match_file
    changes = [it for it in RunChanges.read(journal, run_id).since(0) if it.by_git and is_a_setting(it.name.lower())]
    earlier, copies = _before_git(root, changes), {}
    for name, content in zip(earlier, objects_of(root).contents(list(earlier.values())), strict=True):
        copies[root / name] = copy = run_folder(run_id) / "settings" / name
        private_folder(copy.parent)
        replace_file(copy, content)
    return copies


def _before_git(root: Path, changes: Iterable[Change]) -> dict[str, Entry]:
    """The user's latest version of each file that now has a version that git brought."""
    own: dict[str, Entry | None] = {}
    brought: dict[str, set[str]] = defaultdict(set)
    for change in changes:
        if _blob(change.before) not in brought[change.name]:
            own[change.name] = change.before
        brought[change.name].add(_blob(change.after))
        if _blob(change.after) == _blob(own[change.name]):
            brought[change.name].clear()
    files = {name: entry for name, entry in own.items() if entry and entry.is_file}
    return {name: entry for name, entry in files.items() if _blob_at(root / name) in brought[name]}


def _blob(entry: Entry | None) -> str:
    return entry.blob if entry else ""


def _blob_at(path: Path) -> str:
    return read_entry(path, path.lstat().st_mode)[0].blob if path.is_file() or path.is_symlink() else ""


@dataclass(frozen=True)
class KeptSettings(Layer):
    """Tells the user which files the run doesn't read as they are."""

    paths: tuple[Path, ...]

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        if run.parent is None:
            run.notify(KEPT.format(paths=some([os.path.relpath(path, run.files.root) for path in self.paths])))
        return await next(run, setup)
