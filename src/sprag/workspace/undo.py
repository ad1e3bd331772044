"""Taking a run's changes back, for the user or for a check, without touching anything of the user's."""

import asyncio
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sprag.core.effects import Change, Entry, merged
from sprag.core.events import CheckpointTaken, Event, FilesChanged, Undone
from sprag.core.history import Summary
from sprag.core.messages import Call
from sprag.core.protocols import Journal
from sprag.core.run import Run, View
from sprag.errors import RunFailed, SpragError, UsageError
from sprag.util.git import Repository
from sprag.util.paths import inside, private_folder, run_folder, state_folder
from sprag.util.text import as_text, some
from sprag.workspace import Sandbox, open_workspace
from sprag.workspace.apply import ChangedMeanwhile, apply
from sprag.workspace.checkpoints import changes_by, checkpoint, close_checkpoint, store_of
from sprag.workspace.tree import Blobs

UNDONE = "The user undid your changes{since}. These files are back as they were before: {paths}. Read them again first."
REDONE = "The user took back their undo, so your changes to these files are in place again: {paths}."


class RunChanges(View):
    """The run's changes that are still in force, each with its step."""

    sees = (FilesChanged, Undone)

    def __init__(self) -> None:
        self.standing: list[tuple[int, Change]] = []
        self.undone: list[list[tuple[int, Change]]] = []

    def apply(self, event: Event) -> None:
        if isinstance(event, FilesChanged) and event.cause != "undo":
            self.standing += [(event.step, change) for change in event.changes]
        elif isinstance(event, Undone) and event.redo:
            self.standing += self.undone.pop()
        elif isinstance(event, Undone):
            self.undone.append([item for item in self.standing if _is_undone(item, event)])
            self.standing = [item for item in self.standing if not _is_undone(item, event)]

    def since(self, step: int) -> list[Change]:
        return [change for made_at, change in self.standing if made_at > step]


def _is_undone(item: tuple[int, Change], event: Undone) -> bool:
    return item[0] > event.to_step and not inside(Path(item[1].path), map(Path, event.kept))


@dataclass(frozen=True)
class Outcome:
    """The paths that an undo `restored`, and those that it `left` because checkpoints hold no copy."""

    restored: list[str]
    left: list[str]


@contextmanager
def open_run(journal: Journal, summary: Summary) -> Iterator[Run]:
    """Hold a run and its workspace, without continuing it."""
    if summary.parent:
        raise UsageError(f"{summary.id} is a subagent's run. Its changes belong to the run {summary.parent}.")
    if summary.queue and summary.workspace and Path(summary.workspace).is_relative_to(state_folder() / "copies"):
        raise UsageError(
            f"The run {summary.id} worked in a copy. Its changes reach your files only if they are applied."
        )
    if summary.workspace is None or not Path(summary.workspace).is_dir():
        raise UsageError(
            f"The run {summary.id} has no workspace, or it is gone. A --branch run's work is on its branch."
        )
    root = Path(summary.workspace)
    with journal.claim(summary.id) as owner, open_workspace(root, root, Sandbox(), summary.id) as workspace:
        run = Run(summary.id, journal, owner)
        run.workspace = workspace
        yield run


async def undo(run: Run, *, to_step: int = 0, keep: Sequence[str] = ()) -> Outcome:
    """Take back what the run changed after a step. If the user has changed one of those files too, do nothing."""
    await close_checkpoint(run)
    event = Undone(to_step=to_step, kept=tuple(keep))
    made = [change for step, change in run.view(RunChanges).standing if _is_undone((step, change), event)]
    outcome = await _apply(run, [change.reversed() for change in merged(made)], _interleaved(made), event)
    if outcome.restored:
        since = f" after step {to_step}" if to_step else ""
        run.tell(UNDONE.format(since=since, paths=some(outcome.restored)), source="undo")
    return outcome


async def redo(run: Run) -> Outcome:
    """Take back the last undo."""
    if not (undone := run.view(RunChanges).undone):
        raise UsageError(f"Nothing of the run {run.id} has been undone.")
    outcome = await _apply(run, merged(change for _, change in undone[-1]), [], Undone(redo=True))
    if outcome.restored:
        run.tell(REDONE.format(paths=some(outcome.restored)), source="undo")
    return outcome


def _interleaved(changes: Sequence[Change]) -> list[str]:
    """The files that someone else changed between two changes of the run's."""
    chains: dict[str, Change] = {}
    broken = []
    for change in changes:
        if (earlier := chains.get(change.name)) and earlier.after != change.before and not change.of_a_folder:
            broken.append(change.path)
        chains[change.name] = Change(change.path, (earlier or change).before, change.after)
        if chains[change.name].before == change.after:
            del chains[change.name]
    return broken


async def _apply(run: Run, changes: Sequence[Change], shared: Sequence[str], event: Undone) -> Outcome:
    possible = [change for change in changes if change.reversible]
    left = [change.path for change in changes if not change.reversible]
    if not possible and not event.redo:
        return Outcome([], left)

    try:
        if blocked := sorted(set(shared) - set(left)):
            raise ChangedMeanwhile(blocked)
        await _apply_recorded(run, None, possible, "undo")
    except ChangedMeanwhile as error:
        advice = "" if event.redo else " Add --keep PATH for each one, to leave it as it is and undo the rest."
        raise SpragError(f"{error}{advice}") from None
    run.record(event, durable=True)
    files = [change.path for change in possible if not change.of_a_folder]
    return Outcome(files or [change.path for change in possible], left)


async def _apply_recorded(run: Run, call: Call | None, changes: Sequence[Change], cause: str) -> list[Change]:
    """Apply changes inside a checkpoint, which keeps a copy of what they replace. Only an undo stops at a conflict."""
    store = store_of(run)
    store.pin(change.name for change in changes)
    async with checkpoint(run, call, cause):
        return await asyncio.to_thread(apply, store.root, changes, store.objects, skip_conflicts=cause != "undo")


async def revert(run: Run, call: Call, paths: Collection[str] | None) -> list[Change]:
    """Take back what a call and its hooks did to these paths, or to all. Return the changes that were taken back."""
    changes = changes_by(run, call)
    if paths is not None:
        changes = _concerning(paths, changes)
    for change in changes:
        if change.moved_in:
            _keep_copy(run, change)
    wanted = [replace(change, moved_in=False).reversed() for change in changes]
    made = await _apply_recorded(run, call, [change for change in wanted if change.reversible], "rollback")
    return [change.reversed() for change in made if not change.of_a_folder]


def _concerning(paths: Collection[str], changes: Sequence[Change]) -> list[Change]:
    """The changes to these paths and their folders. If one may be the end of a move, every deletion too."""
    own = [change for change in changes if change.path in paths]
    deletions = [change for change in changes if change.after is None]
    arrived = {change.after.blob for change in own if change.after}
    may_have_moved = any(change.before is None for change in own) or any(
        change.before and change.before.blob in arrived for change in deletions
    )
    above = {str(folder) for path in paths for folder in Path(path).parents}
    folders = [change for change in changes if change.of_a_folder and change.path in above]
    return list(dict.fromkeys([*own, *folders, *(deletions if may_have_moved else [])]))


def _keep_copy(run: Run, change: Change) -> None:
    """Keep a file that was moved in, and tell the user where. It can't go back to where it came from."""
    folder = tempfile.mkdtemp(dir=private_folder(run_folder(run.top.id) / "displaced"))
    copy = shutil.copy(run.files.root / change.name, folder)
    run.top.notify(f"A check removed {change.path}, which had been moved there. It is kept as {copy}.")


class Origins(View):
    """What was there before the run: the repository's commits, and the first version of each file that changed."""

    sees = (CheckpointTaken, FilesChanged)

    def __init__(self) -> None:
        self.commits: Sequence[str] = ()
        self.last_call = time.time()
        self.files: dict[str, Entry | None] = {}

    def apply(self, event: Event) -> None:
        if isinstance(event, CheckpointTaken):
            self.commits = self.commits or event.commits
            if event.cause not in ("rollback", "hook"):
                self.last_call = event.time.timestamp()
        elif isinstance(event, FilesChanged):
            for change in event.changes:
                self.files.setdefault(change.path, change.before)

    def had_line(self, blobs: Blobs, repository: Repository, workspace: Path, path: str, line: str) -> bool:
        with suppress(RunFailed):  # pruned
            if line in as_text(blobs.contents([self.files.get(path)])[0]).splitlines():
                return True
        return repository.ever_had(self.commits, workspace / path, line)
