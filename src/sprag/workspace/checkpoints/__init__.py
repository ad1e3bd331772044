"""Copies of the workspace in a git directory of Sprag's own. The user's repository is never written."""

import sqlite3
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from sprag.core.state import remove_folder
from sprag.workspace.checkpoints.objects import Objects
from sprag.workspace.checkpoints.store import CheckpointStore, hold_workspace, run_ref, store_folder

__all__ = ["CheckpointStore", "forget_runs", "objects_of"]


def objects_of(workspace: Path) -> Objects:
    """For reading, which needs neither the workspace nor its lock."""
    return Objects(store_folder(workspace) / "git", workspace)


def forget_runs(workspace: Path, run_ids: Sequence[str]) -> None:
    """Delete what only these runs' checkpoints hold. When no run is left, the workspace's caches go too."""
    objects = objects_of(workspace)
    with ExitStack() as held:
        hold_workspace(workspace, held)
        objects.git("update-ref", "--stdin", stdin="".join(f"delete {run_ref(id)}\n" for id in run_ids).encode())
        listed = objects.git("for-each-ref", "--count=1", "refs/runs")
        if not objects.folder.exists() or (listed.returncode == 0 and not listed.stdout):
            remove_folder(store_folder(workspace).parent)
            return
        # The next checkpoint builds on the last one, whichever run took it.
        with closing(sqlite3.connect(store_folder(workspace) / "seen.db")) as db:
            for (tree,) in db.execute("SELECT value FROM facts WHERE name = 'tree'"):
                objects.git("update-ref", "refs/last-seen", tree)
        objects.git("gc", "--quiet", "--prune=now")
