"""What a run has changed in its workspace, and taking it back without touching anything of the user's."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sprag.core import state
from sprag.core.errors import SpragError, UsageError
from sprag.core.events import Event, FilesChanged, Undone
from sprag.core.files import Change, merged
from sprag.core.history import Summary, View
from sprag.core.paths import inside
from sprag.core.protocols import Journal
from sprag.core.run import Run
from sprag.core.text import some
from sprag.core.watching import settle, watching
from sprag.workspace import Sandbox, open_workspace

UNDONE = "The user undid your changes{since}. These files are back as they were before: {paths}. Read them again first."
REDONE = "The user took back their undo, so your changes to these files are in place again: {paths}."


class Ledger(View):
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
    """`left` names what the run changed, but checkpoints can't put back."""

    restored: list[str]
    left: list[str]


@contextmanager
def visit(journal: Journal, summary: Summary) -> Iterator[Run]:
    """Hold a run and its workspace, without continuing it."""
    if summary.parent:
        raise UsageError(f"{summary.id} is a subagent's run. Its changes belong to the run {summary.parent}.")
    if summary.queue and summary.workspace and Path(summary.workspace).is_relative_to(state.home() / "copies"):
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
        run.workspace, run.checkpointing = workspace, True
        yield run


async def undo(run: Run, *, to_step: int = 0, keep: Sequence[str] = ()) -> Outcome:
    """Take back what the run changed after a step. If the user has changed one of those files too, do nothing."""
    await settle(run)
    event = Undone(to_step=to_step, kept=tuple(keep))
    made = [change for step, change in run.view(Ledger).standing if _is_undone((step, change), event)]
    outcome = await _apply(run, [change.reversed() for change in merged(made)], _interleaved(made), event)
    if outcome.restored:
        since = f" after step {to_step}" if to_step else ""
        run.tell(UNDONE.format(since=since, paths=some(outcome.restored)), source="undo")
    return outcome


async def redo(run: Run) -> Outcome:
    """Take back the last undo."""
    if not (undone := run.view(Ledger).undone):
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
    store = run.files.checkpoints
    possible = [change for change in changes if change.reversible]
    left = [change.path for change in changes if not change.reversible]
    if not possible and not event.redo:
        return Outcome([], left)
    store.pin(change.name for change in possible)
    async with watching(run, None, "undo"):
        if blocked := sorted({*shared, *store.conflicts(possible)} - set(left)):
            raise SpragError(
                f"Nothing was changed, because these files were also changed outside the run: {some(blocked)}. "
                + ("" if event.redo else "Add --keep PATH for each one, to leave it as it is and undo the rest.")
            )
        await asyncio.to_thread(store.apply, possible)
    run.record(event, durable=True)
    files = [change.path for change in possible if not change.of_a_folder]
    return Outcome(files or [change.path for change in possible], left)
