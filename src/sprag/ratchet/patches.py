"""A run's workspace as patches on a commit: as it was at the start, and just before the mistake."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from sprag.checks.foresight import foreseen
from sprag.core.effects import Entry
from sprag.core.events import CheckpointTaken, FilesChanged
from sprag.errors import RunFailed
from sprag.project import Project
from sprag.ratchet.backtest import RecordedCall, RecordedRun
from sprag.shell.line import parse
from sprag.util.git import Repository
from sprag.util.paths import HARNESS_FILES, inside, matcher
from sprag.util.text import as_text, some
from sprag.workspace.boundary import is_secret
from sprag.workspace.diffs import patch
from sprag.workspace.objects import Objects
from sprag.workspace.provenance import objects_in
from sprag.workspace.tree import Tree, advance, blob_id, changes_between, with_contents, within

LARGEST_FILE = 200_000
_ONLY_NAMING = {"ls", "echo", "printf", "stat", "test", "du", "find", "file"}
_NO_CHECKPOINTS = "The run has no checkpoints, so what commands did to files, and uncommitted changes, are missing."


class Patches:
    """Builds a case's patch `files`, and notes the `paths` that they hold and what the case `lacks`.

    Its trees are the workspace's, in memory, with paths relative to the workspace.
    """

    def __init__(
        self, project: Project, record: RecordedRun, include: Sequence[str], masked: Callable[[str], str]
    ) -> None:
        self.project = project
        self.record = record
        self.masked = masked
        self.repository = Repository.at(project.root)
        self.prefix = os.path.relpath(project.base / record.prefix, project.root)
        self._included = matcher(include)
        self._written: dict[str, bytes] = {}
        self.files: dict[str, bytes] = {}
        self.paths: set[str] = set()
        self.lacks: list[str] = []

    def commit(self) -> str:
        """The commit that the run started from; if it has been rewritten since, its newest ancestor that is left."""
        if not self.repository.folders:
            return ""
        then = f"--before={self.record.summary.started:%Y-%m-%dT%H:%M:%S%z}"
        taken = [event for event in self.record.checkpoints if isinstance(event, CheckpointTaken) and event.commits]
        start = taken[0].commits[0] if taken else self.repository.ask("rev-list", "-1", then, "HEAD")
        return self.repository.ask("merge-base", start or "HEAD", "HEAD")

    def make(self, commit: str, made: RecordedCall | None) -> None:
        tree = within(self._committed.listing(commit), self.prefix) if commit else {}
        moments = {"start.patch": None, "before.patch": made} if made else {"start.patch": None}
        for name, moment in moments.items():
            before = dict(tree)
            self._bring_to(tree, moment)
            if changes := changes_between(self._from_the_root(before), self._from_the_root(tree)):
                self.files[name] = patch(self, changes)
                self.paths.update(change.path for change in changes)

    def contents(self, entries: Sequence[Entry | None]) -> Iterator[bytes]:
        old = [entry for entry in entries if entry and entry.blob not in self._written]
        read = dict(zip(old, self._committed.contents(old), strict=True)) if old else {}
        return (self._written.get(entry.blob, read.get(entry, b"")) if entry else b"" for entry in entries)

    @property
    def _committed(self) -> Objects:
        return objects_in(self.repository)

    def _from_the_root(self, tree: Tree) -> Tree:
        return {os.path.normpath(f"{self.prefix}/{name}"): entry for name, entry in tree.items()}

    def _note_lack(self, text: str) -> None:
        if text not in self.lacks:
            self.lacks.append(text)

    def _bring_to(self, tree: Tree, made: RecordedCall | None) -> None:
        """Make the tree what the workspace was at the start, or just before a call."""
        try:
            then = self._checkpoint(made)
        except RunFailed:
            then = None
        if then is None:
            self._note_lack(_NO_CHECKPOINTS)
            return self._replay_until(tree, made) if made else self._replay_start(tree)

        wanted = {name: then[name] for name in self._belonging(then, set(tree))}
        wanted = {name: entry for name, entry in wanted.items() if name not in tree or tree[name].blob != entry.blob}
        too_large = []
        for change, _, data in with_contents(changes_between({}, wanted), self.record.objects):
            if len(data) > LARGEST_FILE:
                too_large.append(change.path)
            else:
                self._put(tree, change.name, data, executable=bool(wanted[change.name].mode & 0o100))
        gone = {name: entry for name, entry in tree.items() if name not in then}
        for change, data, _ in with_contents(changes_between(gone, {}), self):
            if len(data) <= LARGEST_FILE:
                del tree[change.name]
        if too_large:
            self._note_lack(f"Changes to files of over {LARGEST_FILE:,} bytes are left out: {some(too_large)}.")
        return None

    def _put(self, tree: Tree, name: str, data: bytes, *, executable: bool = False) -> None:
        text = data.decode(errors="replace")
        if b"\0" not in data and (masked := self.masked(text)) != text:
            data = masked.encode()
        tree[name] = Entry(0o100755 if executable else 0o100644, blob_id(data))
        self._written[tree[name].blob] = data

    def _checkpoint(self, made: RecordedCall | None) -> Tree | None:
        """The files at the first checkpoint after that moment; failing that, as the last one left them."""
        events = self.record.checkpoints
        taken = [event for event in events if isinstance(event, CheckpointTaken) and event.cause != "undo"]
        if later := [event for event in taken if made is None or event.time >= made.time]:
            return self.record.objects.listing(later[0].tree)
        if not taken:
            return None
        tree = self.record.objects.listing(taken[-1].tree)
        for event in [event for event in events if isinstance(event, FilesChanged) and event.seq > taken[-1].seq][:1]:
            advance(tree, event.changes)
        return {name: entry for name, entry in tree.items() if entry.blob}

    def _touched(self) -> set[str]:
        """What the run changed or read, less what git ignores: that is private unless the user includes it."""
        names = {change.name for made in self.record.calls for change in made.changes or ()}
        for made in self.record.calls:
            used = [command for command in parse(made.effect.command).commands if command.program not in _ONLY_NAMING]
            words = [word for command in used for word in command.words]
            named = [name for name in (made.call.input.get("path"), *words) if isinstance(name, str) and name]
            names |= {os.path.relpath(self.record.workspace / name, self.record.workspace) for name in named}
        names |= {word.strip(".,;:!?'\"`()") for word in self.record.summary.task.split()}
        top = self.project.root / self.prefix
        ignored = [self.project.root / name for name in self.repository.ignored()]
        return {name for name in names if not inside(Path(os.path.normpath(top / name)), ignored)}

    def _belonging(self, entries: Tree, present: set[str]) -> list[str]:
        """Tracked files, and untracked ones only if the run touched them or the user asks for them."""
        staged = self.repository.tracks([self.project.root / self.prefix])
        known = present | self._touched() | {os.path.relpath(path, self.project.root / self.prefix) for path in staged}
        files = [name for name, entry in entries.items() if entry.is_file and _may_share(name)]
        kept = [name for name in files if name in known or self._included.match_file(name)]
        if len(kept) < len(files) and not self.repository.folders:
            self._note_lack("Without git, the files that the run never touched are left out. --include adds some.")
        return kept

    def _replay_start(self, tree: Tree) -> None:
        """Guess the start of a run that has no checkpoints, from its calls and the files that they named."""
        written = {file.path: made for made, effect in reversed(list(self.record.effects())) for file in effect.files}
        for name in filter(_may_share, self._touched()):
            source, first = self.project.root / self.prefix / name, written.get(self.record.path(name))
            if first and first.overwrote is not None:
                self._put(tree, name, first.overwrote.encode())
            elif not (first or name in tree) and _is_small_file(source):
                self._put(tree, name, source.read_bytes())

    def _replay_until(self, tree: Tree, last: RecordedCall) -> None:
        def read(path: str) -> str | None:
            entry = tree.get(os.path.relpath(self.record.workspace / path, self.record.workspace))
            return as_text(next(self.contents([entry]))) if entry else None

        for made in self.record.calls:
            if made.step < last.step and made.effect.edit:
                for file in foreseen(made.effect, self.record.workspace, read).files:
                    if _may_share(file.path):
                        self._put(tree, file.path, (file.after or "").encode())


def _may_share(name: str) -> bool:
    """Whether a case may hold the file. Secrets stay out, and so does the harness: a trial gets today's."""
    parts = Path(name).parts
    own = {"..", "/", ".git", *(file.lower() for file in HARNESS_FILES)}
    return bool(parts) and not is_secret(name) and not any(part.lower() in own for part in parts)


def _is_small_file(path: Path) -> bool:
    return os.path.isfile(path) and path.resolve() == path and path.stat().st_size <= LARGEST_FILE
