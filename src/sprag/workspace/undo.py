"""Taking a run's changes back for the user, in files and in git, without touching anything of the user's."""

import asyncio
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from sprag.core.effects import Change, GitChange, interleaved, merged, to_files
from sprag.core.events import Event, FilesChanged, Undone
from sprag.core.history import Summary
from sprag.core.messages import Call
from sprag.core.protocols import Journal, Workspace
from sprag.core.run import Run, View
from sprag.errors import SpragError, UsageError
from sprag.util.paths import inside, project_root, state_folder
from sprag.util.text import some
from sprag.workspace import Sandbox, open_workspace
from sprag.workspace.apply import ChangedMeanwhile, apply
from sprag.workspace.authorship import SOMEONE_ELSES, Authorship
from sprag.workspace.boundary import Access
from sprag.workspace.checkpoints import checkpoint, close_checkpoint, record_jobs, repository_of, store_of
from sprag.workspace.commits import described, for_undo
from sprag.workspace.git_state import set_state

UNDONE = "The user undid your changes{since}. These files are back as they were before: {paths}. Read them again first."
REDONE = "The user took back their undo, so your changes to these files are in place again: {paths}."
Review = Callable[[Sequence[str]], None]


class RunChanges(View):
    """The run's changes that are still in force, each with its step."""

    sees = (FilesChanged, Undone)

    def __init__(self) -> None:
        self.standing: list[tuple[int, Change | GitChange]] = []
        self.undone: list[list[tuple[int, Change | GitChange]]] = []
        self.guessed: set[int] = set()

    def apply(self, event: Event) -> None:
        if isinstance(event, FilesChanged) and event.cause != "undo":
            self.standing += [(event.step, change) for change in event.changes]
            self.standing += [(event.step, change) for change in event.git]
            self.guessed |= {event.step} if event.guessed else set()
        elif isinstance(event, Undone) and event.redo:
            self.standing += self.undone.pop()
        elif isinstance(event, Undone):
            if not event.final:
                self.undone.append([item for item in self.standing if _is_undone(item, event)])
            self.standing = [item for item in self.standing if not _is_undone(item, event)]

    def since(self, step: int) -> list[Change]:
        return [change for made_at, change in self.standing if made_at > step and isinstance(change, Change)]


def _is_undone(item: tuple[int, Change | GitChange], event: Undone) -> bool:
    step, change = item
    path = change.path if isinstance(change, Change) else ".git"
    return step > event.to_step and not inside(Path(path), map(Path, event.kept))


@dataclass(frozen=True)
class Outcome:
    """The paths that an undo `restored`, those that it `left` for want of a copy, and what it did in `git`."""

    restored: list[str]
    left: list[str]
    git: list[str] = field(default_factory=list)

    def lines(self, verb: str) -> list[str]:
        """What was done, in words."""
        return [
            *(f"{verb} {path}" for path in self.restored),
            *(f"left as it is, since checkpoints can't put it back: {path}" for path in self.left),
            *(f"git: {line}" for line in self.git),
            *([] if self.restored or self.git else ["There is nothing to undo."]),
        ]


@contextmanager
def open_run(journal: Journal, summary: Summary, workspace: Workspace | None = None) -> Iterator[Run]:
    """Hold a run and its workspace, unless that is open already, without continuing it."""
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
    with (
        journal.claim(summary.id) as owner,
        nullcontext(workspace)
        if workspace
        else open_workspace(root, project_root(root), Sandbox(), summary.id) as opened,
    ):
        run = Run(summary.id, journal, owner)
        run.workspace = opened
        yield run


async def undo(run: Run, *, to_step: int = 0, keep: Sequence[str] = (), review: Review | None = None) -> Outcome:
    """`take_back` at the user's request, which the model is told of."""
    try:
        outcome = await take_back(run, Undone(to_step=to_step, kept=tuple(keep)), review)
    except ChangedMeanwhile as error:
        raise SpragError(f"{error} Add --keep PATH for each one, to leave it as it is and undo the rest.") from None
    if outcome.restored or outcome.git:
        told = UNDONE.format(since=f" after step {to_step}" if to_step else "", paths=some(outcome.restored) or "none")
        run.tell(told + _git_in_words(outcome), source="undo")
    return outcome


async def take_back(run: Run, event: Undone, review: Review | None) -> Outcome:
    """Take back what the run changed after a step. If the user has changed any of that too, do nothing.

    `review` is first shown the files that may have been changed by someone else instead, and can raise to stop it.
    """
    await close_checkpoint(run)
    await record_jobs(run)
    view = run.view(RunChanges)
    items = [item for item in view.standing if _is_undone(item, event)]
    made = [(step, change) for step, change in items if isinstance(change, Change)]
    git = await _git_changes_for(run, items)

    net = merged(change for _, change in made)
    lost = {change.name for change in net if change.is_lost}
    # What appeared while something was lost may be all that is left of it, as an archive is.
    steps = {step for step, change in made if change.name in lost}
    heirs = {change.name for step, change in made if step in steps and change.after}
    # Git still lists a worktree that the run added, so that stays whole.
    worktrees = [
        Path(it.name).parent
        for it in net
        if not it.before and it.name.endswith("/.git") and (run.files.root / it.name).is_file()
    ]
    heirs |= {change.name for change in net if worktrees and inside(Path(change.name), worktrees)}
    saved_over = {change.path for change in net if change.after and change.after.skipped == SOMEONE_ELSES}
    left = [change for change in net if not change.reversible or change.name in heirs]
    staying = {change.name for change in left}
    wanted = [change.reversed() for change in net if change.name not in staying]

    doubtful = {change.path for step, change in made if step in view.guessed and not change.of_a_folder}
    if review and (paths := [change.path for change in wanted if change.path in doubtful]):
        review(paths)
    shared = saved_over | (set(interleaved([change for _, change in made])) - {change.path for change in left})
    outcome = await _carry_out(run, wanted, git, sorted(shared), event)
    return replace(outcome, left=[change.path for change in left])


async def redo(run: Run) -> Outcome:
    """Take back the last undo."""
    if not (undone := run.view(RunChanges).undone):
        raise UsageError(f"Nothing of the run {run.id} has been undone.")
    git = await _git_changes_for(run, undone[-1], redo=True)
    # A large file was first copied when the undo replaced it.
    befores = [(it.name, it.before) for event in run.events(FilesChanged) for it in event.changes if it.before]
    copied = {(name, entry): entry for name, entry in befores if entry.copy}
    net = merged(change for _, change in undone[-1] if isinstance(change, Change))
    net = [replace(it, after=copied.get((it.name, it.after), it.after)) if it.after else it for it in net]
    left = {change.name: change.path for change in net if not change.reversible or change.reversed().is_lost}
    possible = [change for change in net if change.name not in left]
    outcome = await _carry_out(run, possible, git, [], Undone(redo=True))
    if outcome.restored or outcome.git:
        run.tell(REDONE.format(paths=some(outcome.restored) or "none") + _git_in_words(outcome), source="undo")
    return replace(outcome, left=list(left.values()))


async def _git_changes_for(
    run: Run, items: Sequence[tuple[int, Change | GitChange]], *, redo: bool = False
) -> list[GitChange]:
    made = [change for _, change in items if isinstance(change, GitChange)]
    return await asyncio.to_thread(lambda: for_undo(repository_of(run), made, redo=redo))


def _git_in_words(outcome: Outcome) -> str:
    return f" In git: {'; '.join(outcome.git)}." if outcome.git else ""


async def _carry_out(
    run: Run, changes: Sequence[Change], git: Sequence[GitChange], shared: Sequence[str], event: Undone
) -> Outcome:
    if not (changes or git or shared or event.redo):
        return Outcome([], [])
    if shared:
        raise ChangedMeanwhile(shared)
    await apply_recorded(run, None, changes, git, "undo")
    run.record(event, durable=True)
    files = [change.path for change in to_files(changes)]
    return Outcome(files or [change.path for change in changes], [], list(filter(None, map(described, git))))


async def apply_recorded(
    run: Run, call: Call | None, changes: Sequence[Change], git: Sequence[GitChange], cause: str
) -> list[Change]:
    """Apply changes, all or none, in a checkpoint that keeps what they replace. Only an undo stops at a conflict."""
    store = store_of(run)

    def carry_out(authorship: Authorship) -> list[Change]:
        accesses = [Access("write", str(store.root / change.name)) for change in changes]
        if doomed := authorship.note(accesses, os.getpid(), None, may_destroy=False):
            raise SpragError(f"Nothing was changed, because there is no room to keep a copy of {doomed}.")
        with ExitStack() as rollback:
            if git:
                set_state(repository := repository_of(run), git)
                rollback.callback(set_state, repository, [change.reversed() for change in git])
            made = apply(store.root, changes, store.objects, skip_conflicts=cause != "undo")
            rollback.pop_all()
        authorship.note_git(git)
        return made

    store.pin(change.name for change in changes)
    async with checkpoint(run, call, cause) as authorship:
        assert authorship
        return await asyncio.to_thread(carry_out, authorship)
