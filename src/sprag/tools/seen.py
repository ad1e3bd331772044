"""Which version of each file the model knows, so that it never overwrites one that it hasn't seen."""

import os
from datetime import datetime
from pathlib import Path

from sprag.core.events import CallFinished, Event, FilesChanged, PrefixStarted, RunStarted, WorkspaceBuilt
from sprag.core.run import Run, View
from sprag.util.text import valid
from sprag.workspace.tree import blob_id


class _Seen(View):
    sees = (CallFinished, PrefixStarted)

    def __init__(self) -> None:
        self.files: dict[str, tuple[str, datetime]] = {}

    def apply(self, event: Event) -> None:
        if isinstance(event, CallFinished) and event.result.seen:
            path, blob = event.result.seen
            self.files[path] = blob, event.time
        elif isinstance(event, PrefixStarted) and event.cause == "attempt":
            self.files.clear()


def seen(run: Run, real: Path, content: bytes) -> tuple[str, str]:
    """The value for `ToolResult.seen`."""
    return valid(os.path.relpath(real, run.files.root)), blob_id(content)


def is_news(run: Run, real: Path, content: bytes) -> bool:
    """Whether anything but the model's own calls has changed a file since it was read, or else since the run began."""
    path, blob = seen(run, real, content)
    began = max(event.time for event in (*run.events(RunStarted), *run.top.events(WorkspaceBuilt)))
    known, since = run.view(_Seen).files.get(path, (None, began))
    if known == blob:
        return False
    for event in run.top.events(FilesChanged):
        if event.time > since and event.cause != "hook" and (event.call_key or "").rpartition("~")[0] == run.id:
            for change in (change for change in event.changes if change.path == path and not change.by_git):
                if event.cause == "rollback" or known is None or not change.before or known == change.before.blob:
                    known = change.after.blob if change.after else None
    if known is not None:
        return known != blob
    return real.is_relative_to(run.files.root) and real.stat().st_ctime > since.timestamp()
