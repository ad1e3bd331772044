"""Deleting what old runs keep on disk."""

import os
import sqlite3
from collections.abc import Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path

from sprag.core.events import GuardFired
from sprag.core.history import Summary
from sprag.core.protocols import Journal
from sprag.errors import RunBusy
from sprag.journal import SqlJournal
from sprag.ratchet.records import remember
from sprag.util.git import GitError
from sprag.util.paths import remove_folder, state_folder, workspace_state
from sprag.util.text import batched, short_hash
from sprag.workspace.checkpoints import hold_workspace, kept_refs, objects_of, run_ref, store_folder
from sprag.workspace.stored_tree import StoredTree, unapplied


def old_runs(journal: Journal, before: datetime, *, unapplied_too: bool = False) -> list[Summary]:
    """The runs that ended before a time. By default, served runs whose work isn't applied are spared."""
    found = journal.runs(limit=None, before=before)
    ended = [run for run in found if run.status not in ("running", "queued", "waiting")]
    return [run for run in ended if unapplied_too or not (run.queue and unapplied(journal, run.id))]


def prune(journal: SqlJournal, runs: list[Summary], *, transcripts: bool) -> list[str]:
    """Delete the checkpoints and offloaded output of these runs, and with `transcripts` their events.

    Return what had to be left, and why.
    """
    by_workspace: dict[str | None, list[Summary]] = {}
    for run in runs:
        by_workspace.setdefault(run.workspace, []).append(run)
    left = []
    stored = set().union(*(StoredTree(journal, run.id).blobs() for run in runs if run.queue))
    pictures = _pictures(journal, runs) if transcripts else set()
    for workspace, group in by_workspace.items():
        try:
            if workspace:
                _forget_checkpoints(Path(workspace), [run.id for run in group])
            for run in group:
                _forget(journal, run, transcripts)
        except (RunBusy, GitError) as error:
            left.append(str(error))
    if stored:
        old = {run.id for run in runs}
        others = [run for run in journal.runs(limit=None) if run.queue and run.id not in old]
        journal.keep_only(set().union(*(StoredTree(journal, run.id).blobs() for run in others)), sorted(stored))
    if pictures:
        journal.keep_only(_pictures(journal, journal.runs(limit=None)), sorted(pictures))
    return left


def _pictures(journal: SqlJournal, runs: Sequence[Summary]) -> set[str]:
    return set().union(*(journal.media_of(run.id) for run in runs))


def _forget_checkpoints(workspace: Path, run_ids: Sequence[str]) -> None:
    """Delete what only these runs' checkpoints hold. When no run is left, the workspace's caches go too."""
    objects = objects_of(workspace)
    with ExitStack() as held:
        hold_workspace(workspace, held)
        if objects.folder.exists():
            refs = [ref for id in run_ids for ref in (run_ref(id), kept_refs(id))]
            listed = (objects.git.run("for-each-ref", "--format=delete %(refname)", *it) for it in batched(refs, 500))
            objects.git.run("update-ref", "--stdin", stdin=b"".join(listed))
        if not (objects.folder.exists() and objects.git.run("for-each-ref", "--count=1", "refs/runs")):
            remove_folder(workspace_state(workspace))
            return
        # The next checkpoint builds on the last one, whichever run took it.
        with closing(sqlite3.connect(store_folder(workspace) / "seen.db")) as db:
            for (tree,) in db.execute("SELECT value FROM facts WHERE name = 'tree' AND value != ''"):
                objects.git.run("update-ref", "refs/last-seen", tree)
        objects.git.run("gc", "--quiet", "--prune=now")


def _forget(journal: Journal, run: Summary, transcript: bool) -> None:
    with journal.claim(run.id):
        for kind in ("runs", "scratch", "copies"):
            remove_folder(state_folder() / kind / short_hash(run.id))
        (state_folder() / "scratch" / f"{short_hash(run.id)}.lock").unlink(missing_ok=True)
        if transcript:
            # A real firing keeps its rule from being called obsolete, so it outlasts its run.
            for event in journal.read(run.id, only=[GuardFired]):
                firing = {"rule": event.rule, "model": event.model, "time": event.time.isoformat()}
                remember(Path(run.project), "firings", firing)
            journal.delete(run.id)


def disk_use() -> int:
    sizes = (os.lstat(f"{folder}/{name}").st_size for folder, _, names in os.walk(state_folder()) for name in names)
    return sum(sizes)
