"""A run's workspace as patches on a commit: as it was at the start, and just before the mistake."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from sprag.core.commands import commands
from sprag.core.effects import Effect, as_text, foreseen, reader
from sprag.core.errors import RunFailed
from sprag.core.events import CheckpointTaken, FilesChanged
from sprag.core.files import Entry
from sprag.core.paths import HARNESS_FILES, inside, matcher
from sprag.core.text import map_strings, some
from sprag.project import Project
from sprag.ratchet.deeds import Deed, Record
from sprag.ratchet.scratch import Checkout, put, scratch_folder
from sprag.workspace.boundary import is_secret
from sprag.workspace.checkpoints.objects import blob_id
from sprag.workspace.repository import Repository

LARGEST_FILE = 200_000
_ONLY_NAMING = {"ls", "echo", "printf", "stat", "test", "du", "find", "file"}
_NO_CHECKPOINTS = "The run has no checkpoints, so what commands did to files, and uncommitted changes, are missing."


class Patches:
    """`make` fills in the patch `files`, the `paths` that they hold, and what the case `lacks`."""

    def __init__(self, project: Project, record: Record, include: Sequence[str], masked: Callable[[str], str]) -> None:
        self.project = project
        self.record = record
        self.masked = masked
        self.repository = Repository.at(project.root)
        self.prefix = os.path.relpath(project.base / record.prefix, project.root)
        self._included = matcher(include)
        self.files: dict[str, bytes] = {}
        self.paths: set[str] = set()
        self.lacks: list[str] = []

    def commit(self) -> str:
        """The commit that the run started from; if it has been rewritten since, its newest ancestor that is left."""
        if not self.repository.folders:
            return ""
        then = f"--before={self.record.summary.started:%Y-%m-%dT%H:%M:%S%z}"
        start = next(iter(self.record.commits), "") or self.repository.ask("rev-list", "-1", then, "HEAD")
        return self.repository.ask("merge-base", start or "HEAD", "HEAD")

    def make(self, commit: str, deed: Deed | None) -> None:
        with scratch_folder() as root:
            checkout = Checkout(root, self.project)
            if commit:
                checkout.start_from(commit)
            trees = [checkout.tree()]
            for moment in [None, deed] if deed else [None]:
                self._bring_to(root, moment)
                trees.append(checkout.tree())
            # With no context, a patch holds nothing but what changed.
            options = ["--binary", "--unified=0", "--no-renames"]
            for name, before, after in zip(["start.patch", "before.patch"], trees, trees[1:], strict=False):
                if patch := checkout.git("diff", *options, before, after):
                    self.files[name] = patch
                    changed = checkout.git("diff", "--name-only", "-z", "--no-renames", before, after)
                    self.paths.update(filter(None, as_text(changed).split("\0")))

    def _note_lack(self, text: str) -> None:
        if text not in self.lacks:
            self.lacks.append(text)

    def _bring_to(self, root: Path, deed: Deed | None) -> None:
        """Make the scratch folder what the workspace was at the start, or just before a deed."""
        workspace = root / self.prefix
        try:
            entries = self._entries(deed)
        except RunFailed:
            entries = None
        if entries is None:
            self._note_lack(_NO_CHECKPOINTS)
            self._replay(workspace, deed)
            return
        present = {
            os.path.relpath(f"{top}/{name}", workspace) for top, _, names in os.walk(workspace) for name in names
        }
        present = {name for name in present if ".git" not in Path(name).parts}
        wanted = [name for name in self._belonging(entries, present) if _differs(workspace / name, entries[name])]
        too_large = []
        for name, data in zip(wanted, self.record.objects.contents([entries[name] for name in wanted]), strict=True):
            if len(data) > LARGEST_FILE:
                too_large.append(name)
            else:
                self._put(workspace, name, data, executable=bool(entries[name].mode & 0o100))
        for name in present - entries.keys():
            if (workspace / name).lstat().st_size <= LARGEST_FILE:
                put(workspace, name, None)
        if too_large:
            self._note_lack(f"Changes to files of over {LARGEST_FILE:,} bytes are left out: {some(too_large)}.")

    def _put(self, workspace: Path, name: str, data: bytes, *, executable: bool = False) -> None:
        text = data.decode(errors="replace")
        masked = data if b"\0" in data or (hidden := self.masked(text)) == text else hidden.encode()
        put(workspace, name, masked, executable=executable)

    def _entries(self, deed: Deed | None) -> dict[str, Entry] | None:
        """The files at the first checkpoint after that moment; failing that, as the last one left them."""
        events = self.record.checkpoints
        taken = [event for event in events if isinstance(event, CheckpointTaken) and event.cause != "undo"]
        if not taken:
            return None
        later = [event for event in taken if deed is None or event.time >= deed.time]
        entries = self.record.objects.listing((later or taken[-1:])[0].tree)
        last = (
            []
            if later
            else [event for event in events if isinstance(event, FilesChanged) and event.seq > taken[-1].seq]
        )
        for change in last[0].changes if last else ():
            entries.pop(change.name, None)
            entries |= {change.name: change.after} if change.after and change.after.blob else {}
        return entries

    def _touched(self) -> set[str]:
        """What the run changed or read, less what git ignores: that is private unless the user includes it."""
        names = {change.name for deed in self.record.deeds for change in deed.changes or ()}
        for call in (deed.call for deed in self.record.deeds):
            used = [words for words in commands(Effect(call.name, call.input).command) if words[0] not in _ONLY_NAMING]
            words = [word for words in used for word in words]
            named = [name for name in (call.input.get("path"), *words) if isinstance(name, str) and name]
            names |= {os.path.relpath(self.record.workspace / name, self.record.workspace) for name in named}
        names |= {word.strip(".,;:!?'\"`()") for word in self.record.summary.task.split()}
        top = self.project.root / self.prefix
        ignored = [self.project.root / name for name in self.repository.ignored()]
        return {name for name in names if not inside(Path(os.path.normpath(top / name)), ignored)}

    def _belonging(self, entries: dict[str, Entry], present: set[str]) -> list[str]:
        """Tracked files, and untracked ones only if the run touched them or the user asks for them."""
        staged = self.repository.tracks([self.project.root / self.prefix])
        known = present | self._touched() | {os.path.relpath(path, self.project.root / self.prefix) for path in staged}
        files = [name for name, entry in entries.items() if entry.is_file and _may_share(name)]
        kept = [name for name in files if name in known or self._included.match_file(name)]
        if len(kept) < len(files) and not self.repository.folders:
            self._note_lack("Without git, the files that the run never touched are left out. --include adds some.")
        return kept

    def _replay(self, workspace: Path, deed: Deed | None) -> None:
        """With no checkpoints, the calls themselves are all there is to go on, and the files that they named."""
        workspace.mkdir(parents=True, exist_ok=True)
        if deed is None:
            self._replay_start(workspace)
        for earlier in self.record.deeds if deed else ():
            if deed and earlier.step < deed.step and earlier.call.name != "run_bash":
                input = map_strings(
                    earlier.call.input, lambda text: text.replace(str(self.record.workspace), str(workspace))
                )
                for file in foreseen(earlier.call.name, input, workspace, workspace, reader(workspace)).files:
                    if _may_share(file.path):
                        self._put(workspace, file.path, (file.after or "").encode())

    def _replay_start(self, workspace: Path) -> None:
        written = {file.path: deed for deed, effect in reversed(list(self.record.effects())) for file in effect.files}
        for name in filter(_may_share, self._touched()):
            source, first = self.project.root / self.prefix / name, written.get(self.record.path(name))
            if first and first.overwrote is not None:
                self._put(workspace, name, first.overwrote.encode())
            elif not (first or os.path.exists(workspace / name)) and _is_small_file(source):
                self._put(workspace, name, source.read_bytes())


def _may_share(name: str) -> bool:
    """The harness's own files stay out too: a trial gets the project's present ones."""
    parts = Path(name).parts
    own = {"..", "/", ".git", *(file.lower() for file in HARNESS_FILES)}
    return bool(parts) and not is_secret(parts[-1]) and not any(part.lower() in own for part in parts)


def _is_small_file(path: Path) -> bool:
    return os.path.isfile(path) and path.resolve() == path and path.stat().st_size <= LARGEST_FILE


def _differs(path: Path, entry: Entry) -> bool:
    return not path.is_file() or blob_id(path.read_bytes()) != entry.blob
