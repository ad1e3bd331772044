"""Deleting what old runs keep on disk."""

import os
from datetime import datetime
from pathlib import Path

from sprag.carrying import Carried, unapplied
from sprag.core import state
from sprag.core.errors import RunBusy
from sprag.core.history import Summary
from sprag.core.protocols import Journal
from sprag.journal import SqlJournal
from sprag.workspace.checkpoints import forget_runs


def old_runs(journal: Journal, before: datetime, *, unapplied_too: bool = False) -> list[Summary]:
    """A run that is working or waiting for a person is never old. Nor, by default, is one whose work isn't applied."""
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
    carried = set().union(*(Carried(journal, run.id).blobs() for run in runs if run.queue))
    for workspace, group in by_workspace.items():
        try:
            if workspace:
                forget_runs(Path(workspace), [run.id for run in group])
            for run in group:
                _forget(journal, run, transcripts)
        except RunBusy as error:
            left.append(str(error))
    if carried:
        old = {run.id for run in runs}
        others = [run for run in journal.runs(limit=None) if run.queue and run.id not in old]
        journal.keep_only(set().union(*(Carried(journal, run.id).blobs() for run in others)), sorted(carried))
    return left


def _forget(journal: Journal, run: Summary, transcript: bool) -> None:
    with journal.claim(run.id):
        for folder in (
            state.run_folder(run.id),
            *(state.home() / kind / state.key(run.id) for kind in ("scratch", "copies")),
        ):
            state.remove_folder(folder)
        if transcript:
            journal.delete(run.id)


def disk_use() -> int:
    sizes = (os.lstat(f"{folder}/{name}").st_size for folder, _, names in os.walk(state.home()) for name in names)
    return sum(sizes)
