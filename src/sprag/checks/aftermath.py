"""What a call turned out to do, to files and in git, and taking back the part that a check refuses."""

import os
import shutil
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from sprag.core.effects import Change, GitChange, interleaved, merged, own_work
from sprag.core.events import FilesChanged
from sprag.core.messages import Call
from sprag.core.run import Run
from sprag.util.paths import private_folder, run_folder
from sprag.util.text import some
from sprag.workspace.checkpoints import provenance_of, recorded_for, repository_of, store_of
from sprag.workspace.commits import NewCommits, for_undo, new_commits, short, unstaging
from sprag.workspace.git_state import INDEX
from sprag.workspace.undo import apply_recorded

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
    def of(cls, run: Run, call: Call) -> "Aftermath":
        return cls(run, call, [event for event in recorded_for(run, call) if event.cause != "hook"])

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
        self._keep_copies([change for change in changes if is_unsure or change.moved_in])
        shared = interleaved(change for event in now.events for change in event.changes)
        wanted = [it.reversed() for it in changes if replace(it, moved_in=False).reversible and it.path not in shared]

        refused = {change.path for change in changes}
        refused |= {change.path for change in self.only_committed if paths is None or change.path in paths}
        git, notes = now._out_of_git(refused) if now.git else ([], [])
        made = await apply_recorded(self.run, self.call, wanted, git, "rollback")
        reverted = {change.path for change in made if not change.of_a_folder}
        reverted |= {change.path for change in self.only_committed if git and change.path in refused}
        if staying := [it.path for it in changes if not it.of_a_folder and it.path not in reverted]:
            notes.append(NOT_REVERTED.format(paths=some(staying)))
            self.run.top.notify(f"A check refused the change to {some(staying)}, but it couldn't be taken back.")
        return reverted, [REVERTED.format(paths=some(sorted(reverted)) or "none"), *dict.fromkeys(notes)]

    async def take_back_whole(self) -> None:
        """Take back all that the call did, what git brought included."""
        git = for_undo(repository_of(self.run), self.git)
        files = [change.reversed() for change in self.changes if change.reversible]
        await apply_recorded(self.run, self.call, files, git, "rollback")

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

    def _keep_copies(self, changes: Sequence[Change]) -> None:
        root = self.run.files.root
        files = [
            change for change in changes if change.after and change.after.can_be_held and (root / change.name).is_file()
        ]
        if not files:
            return
        folder = Path(tempfile.mkdtemp(dir=private_folder(run_folder(self.run.top.id) / "displaced")))
        for change in files:
            (folder / change.name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / change.name, folder / change.name, follow_symlinks=False)
        place = folder / files[0].name if len(files) == 1 else folder
        self.run.top.notify(f"A check took back {some([it.path for it in files])}. What was there is kept as {place}.")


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
