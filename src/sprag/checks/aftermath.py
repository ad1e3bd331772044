"""What a call turned out to do, to files and in git, and taking back the part that a check refuses."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from sprag.checks.check import Comment, Fail, Halt, Rewrite, Verdict
from sprag.core.effects import Change, Effect, GitChange, interleaved, merged, own_work, to_files
from sprag.core.events import FilesChanged
from sprag.core.messages import Call, ToolResult
from sprag.core.run import Run
from sprag.errors import SpragError
from sprag.shell.line import parse
from sprag.util.paths import private_folder, run_folder
from sprag.util.text import some
from sprag.workspace.checkpoints import provenance_of, recorded_for, repository_of, store_of
from sprag.workspace.commits import NewCommits, for_undo, new_commits, short, unstaging
from sprag.workspace.git_state import INDEX
from sprag.workspace.undo import apply_recorded

HOOK_CHANGED = "A hook then changed {paths}. Read that again before you edit it."
NOT_FROM_GIT = "These files are read-only to you, except as an existing commit or stash has them: {paths}."
OUT_OF_REACH = "git had to change {path}, which is outside the workspace. {outcome} Tell the user."
REVERTED = "So this call's changes to these files were taken back: {paths}"
NOT_REVERTED = "These could not be taken back, as when someone else has changed them too, so mend them: {paths}"
UNCOMMITTED = "The commit that held them was taken back too: {branch} is at {base}, not {commit}. Look at `git status`."
STILL_COMMITTED = "The commit that holds them stays, because someone else has committed on top of it. Tell the user."


@dataclass(frozen=True)
class Aftermath:
    """The call's own `events`. What its hooks change comes later, and counts only in a revert."""

    run: Run
    call: Call
    events: Sequence[FilesChanged]

    @classmethod
    async def of(cls, run: Run, call: Call) -> "Aftermath":
        done = cls(run, call, [event for event in recorded_for(run, call) if event.cause != "hook"])
        if done.git:  # This asks git, and the answer is kept.
            await asyncio.to_thread(lambda: done.only_committed)
        return done

    @cached_property
    def changes(self) -> list[Change]:
        return merged(change for event in self.events for change in event.changes)

    @cached_property
    def work(self) -> list[Change]:
        """The changes to files, less what git brought."""
        return own_work(change for event in self.events for change in event.changes)

    @property
    def git(self) -> list[GitChange]:
        return [change for event in self.events for change in event.git]

    @property
    def guessed(self) -> bool:
        return any(event.guessed for event in self.events)

    @cached_property
    def commits(self) -> list[NewCommits]:
        if not any(change.made for change in self.git):
            return []
        return new_commits(repository_of(self.run), self.run.files.root, self.git)

    @cached_property
    def only_committed(self) -> list[Change]:
        """The call's changes that are in a commit and in no file, as when it has left that branch again."""
        committed = [change for it in self.commits if not it.change.by_git for change in it.net_changes]
        if not committed:
            return []
        top, root = store_of(self.run).repository.root, self.run.files.root
        staged = {
            os.path.relpath(top / it.name.removeprefix(INDEX), root) for it in self.git if it.name.startswith(INDEX)
        }
        return provenance_of(self.run).not_in_the_workspace(committed, staged)

    async def revert(self, paths: Collection[str] | None) -> tuple[set[str], list[str]]:
        """Take back what the call and its hooks did to these paths, or to all. Return them, and what to tell."""
        now = replace(self, events=recorded_for(self.run, self.call))
        changes = now.work if paths is None else _concerning(paths, now.work)
        # Where it is unclear whose a change is, or where else its content might be, the user gets a copy.
        is_unsure = now.guessed or any(change.is_lost for change in changes)
        await self._keep_copies([change for change in changes if is_unsure or change.moved_in])
        shared = interleaved(change for event in now.events for change in event.changes)
        wanted = [it.reversed() for it in changes if replace(it, moved_in=False).reversible and it.path not in shared]

        refused = {change.path for change in changes}
        refused |= {change.path for change in self.only_committed if paths is None or change.path in paths}
        git, notes = await asyncio.to_thread(now._out_of_git, refused) if now.git else ([], [])
        made = await apply_recorded(self.run, self.call, wanted, git, "rollback")
        restored = {change.path for change in to_files(made)}
        restored |= {change.path for change in self.only_committed if git and change.path in refused}
        if staying := [it.path for it in to_files(changes) if it.path not in restored]:
            notes.append(NOT_REVERTED.format(paths=some(staying)))
            self.run.top.notify(f"A check refused the change to {some(staying)}, but it couldn't be taken back.")
        return restored, [REVERTED.format(paths=some(sorted(restored)) or "none"), *dict.fromkeys(notes)]

    def _out_of_git(self, paths: set[str]) -> tuple[list[GitChange], list[str]]:
        repository, notes = repository_of(self.run), []
        changes: dict[str, GitChange] = {}
        head = repository.resolve("HEAD")
        for commits in self.commits:
            if not (dropping := commits.taking_back(self.git, paths)):
                continue
            if not commits.is_still_on_top:
                notes.append(STILL_COMMITTED)
                continue
            changes |= {change.name: change for change in dropping}
            name, base, tip = map(short, (commits.change.name, dropping[0].after, commits.change.after))
            notes.append(UNCOMMITTED.format(branch=name, base=base, commit=tip))
            if commits.is_checked_out:
                head = dropping[0].after or ""
        files = [self.run.files.root / path for path in sorted(paths)]
        return [*changes.values(), *unstaging(repository, files, self.git, head=head)], notes

    async def _keep_copies(self, changes: Sequence[Change]) -> None:
        root = self.run.files.root
        files = [
            change for change in changes if change.after and change.after.can_be_held and (root / change.name).is_file()
        ]
        if not files:
            return
        folder = Path(tempfile.mkdtemp(dir=private_folder(run_folder(self.run.top.id) / "displaced")))
        for change in files:
            (folder / change.name).parent.mkdir(parents=True, exist_ok=True)
            await asyncio.to_thread(shutil.copy, root / change.name, folder / change.name, follow_symlinks=False)
        place = folder / files[0].name if len(files) == 1 else folder
        self.run.top.notify(f"A check took back {some([it.path for it in files])}. What was there is kept as {place}.")


def judge_protected(effect: Effect, done: Aftermath) -> list[Verdict]:
    """The sandbox lets git write protected files. Whatever it wrote there must have been in the repository before."""
    if not (effect.command and done.events):
        return []
    was_lent = not done.guessed or any(command.brings_files for command in parse(effect.command).commands)
    changes = to_files([*(done.work if was_lent else ()), *done.only_committed])
    paths = store_of(done.run).boundary.only_for_git([change.path for change in changes]) if changes else []
    return [Fail(NOT_FROM_GIT.format(paths=some(paths)), revert=True, paths=paths)] if paths else []


def with_verdicts(result: ToolResult, verdicts: Sequence[Verdict]) -> ToolResult:
    for verdict in verdicts:
        if isinstance(verdict, Rewrite) and verdict.output is not None:
            result = result.with_output(verdict.output)
        elif isinstance(verdict, Halt):
            result = replace(result, halt=verdict.reason)
    said = [verdict.text for verdict in verdicts if isinstance(verdict, Fail | Comment)]
    has_failed = any(isinstance(verdict, Fail) and verdict.text for verdict in verdicts)
    return result.adding("\n".join(said), is_error=has_failed) if said else result


def with_hooks_changes(run: Run, call: Call, result: ToolResult, *, after: int) -> ToolResult:
    events = recorded_for(run, call)
    of_hooks = [event for event in events if event.cause == "hook" and event.seq > after]
    by_hooks = {it.name for event in of_hooks for it in to_files(event.changes)}
    if paths := [it.path for it in merged(it for event in events for it in event.changes) if it.name in by_hooks]:
        result = result.adding(HOOK_CHANGED.format(paths=some(paths)))
    return result


async def reverted(run: Run, call: Call, verdicts: Sequence[Verdict], result: ToolResult) -> ToolResult:
    """Take back, in one go, all that the failures ask for."""
    if not (failures := [verdict for verdict in verdicts if isinstance(verdict, Fail) and verdict.revert]):
        return result
    done = await Aftermath.of(run, call)
    if not (done.work or done.only_committed):
        return result
    everything = any(failure.paths is None for failure in failures)
    paths, notes = await done.revert(None if everything else {path for it in failures for path in it.paths or ()})
    kept = tuple(path for path in result.changed if path not in paths)
    return replace(result.adding("\n".join(notes), gap="\n"), changed=kept, seen=None)


async def taken_back_whole(run: Run, call: Call, path: str) -> ToolResult:
    """Take back all that a call did, what git brought included, because git couldn't write a path.

    Git carries on when it can't write a file, which would leave a switch or a stash half done.
    """
    done = await Aftermath.of(run, call)
    try:
        git = await asyncio.to_thread(lambda: for_undo(repository_of(run), done.git))
        await apply_recorded(run, call, [it.reversed() for it in done.changes if it.reversible], git, "rollback")
        outcome = "So the whole call was taken back."
    except SpragError as error:
        outcome = f"The call is half done, and taking it back failed: {error}"
    return ToolResult(OUT_OF_REACH.format(path=path, outcome=outcome), is_error=True)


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
