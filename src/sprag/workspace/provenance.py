"""Telling what git brought from what the agent wrote, by whether the content was there before the agent came."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from sprag.core.effects import Change, Entry
from sprag.core.events import FilesChanged
from sprag.util.git import Repository
from sprag.workspace.objects import Objects
from sprag.workspace.tree import LARGEST_COPY

if TYPE_CHECKING:
    from sprag.workspace.checkpoints import CheckpointStore

_MOST_VERSIONS = 30
_MOST_COMMITS = 5000
_CONFLICT_MARKER = re.compile(rb"(<{7}|={7}|>{7}|\|{7})( |$)")
_INDEX_ENTRY = re.compile(r"\d+ (\w+) 0\t([^\0]+)\0.*\n  mtime: (\d+):(\d+)\n.*\n.*\n  size: (\d+).*\n?")
_RAW_DIFF = re.compile(r":(\d+) (\d+) (\w+) (\w+) \w+\0([^\0]+)\0")


class Provenance:
    """Knows the versions that each file has had: in commits that the agent didn't make, and in the workspace.

    `events` are the run's so far, and `tips` the commits that the repository's refs had at its start.
    """

    def __init__(
        self, store: "CheckpointStore", events: Sequence[FilesChanged], tips: Sequence[str], nested: Path | None = None
    ) -> None:
        self._store, self._tips, self._guessed = store, tips, events[-1].guessed
        self._events, self._nested = events, dict[str, Provenance | None]()
        self._repository = Repository.at(nested or store.repository.root, isolated=nested is not None)
        self._prefix = os.path.relpath(store.root, self._repository.root)
        self._made = {commit for event in events for change in event.git for commit in change.made}
        self._head_moved = any(it.before != it.after and (it.by_git or it.name == "HEAD") for it in events[-1].git)
        self._only_git_committed = {it.by_git for it in events[-1].git if it.made} == {True}
        self._earlier: dict[str, list[Entry]] = defaultdict(list)
        # What a rollback or an undo took away has been refused, so it can't come back for free.
        for event in (event for event in reversed(events) if event.cause not in ("rollback", "undo", "hook")):
            for change in event.changes:
                self._earlier[change.name] += [change.before] if change.before and change.before.blob else []

    def confirmed(self, changes: Sequence[Change]) -> list[Change]:
        """Keep `by_git` only where it holds. A file that git brought and the agent then edited becomes two changes."""
        doubtful = {it.name for it in changes if it.by_git and not self._owner(it.name)._is_plainly_brought(it)}
        if not self._repository.folders:
            return [replace(change, by_git=False) if change.name in doubtful else change for change in changes]
        history = self._history(doubtful)
        found: list[Change] = []
        for change in changes:
            found += (
                self._traced(change, history[change.name]) if change.by_git and change.name in doubtful else [change]
            )
        return found

    def not_in_the_workspace(self, committed: Sequence[Change], staged: set[str]) -> list[Change]:
        """Those of a commit's changes that are new, and that no file shows. The agent has itself `staged` some."""
        hidden = []
        for change in committed:
            blob, (in_index, is_clean) = change.after.blob if change.after else "", self._in_index(change.name)
            is_shown = is_clean if blob else not os.path.lexists(self._store.root / change.name)
            is_known = blob in (entry.blob for entry in self._earlier[change.name])
            if not is_known and (in_index != blob or (change.name in staged and not is_shown)):
                hidden.append(change)
        history = self._history({change.name for change in hidden if change.after})
        return [it for it in hidden if not (it.after and it.after.blob in (old.blob for old in history[it.name]))]

    def _owner(self, name: str) -> "Provenance":
        """The provenance for a file: that of the worktree, clone or submodule that it is in, if it is in one."""
        for folder in map(str, PurePath(name).parents[:-1]):
            if folder not in self._nested:
                path = self._store.root / folder
                counts = (path / ".git").exists() and not self._store.boundary.only_for_git([name])
                self._nested[folder] = Provenance(self._store, self._events[-1:], (), path) if counts else None
            if nested := self._nested[folder]:
                return nested
        return self

    def _is_plainly_brought(self, change: Change) -> bool:
        if not self._repository.folders:
            return False
        if change.after is None:
            was_merged_away = self._only_git_committed and not self._in_index(change.name)[0]
            return not self._guessed or was_merged_away or self._in_repository(change.name) not in self._head
        if change.after.is_folder or change.after in self._earlier[change.name]:
            return True
        in_head = self._head.get(self._in_repository(change.name))
        return bool(in_head and in_head.blob in self._blobs_of(change))

    def _blobs_of(self, change: Change) -> set[str]:
        """The ids of a file's content: as it is, and as git stores it, after any filter or change of line endings."""
        in_index, is_clean = self._in_index(change.name)
        return {change.after.blob if change.after else "", in_index if is_clean else ""} - {""}

    def _traced(self, change: Change, history: Sequence[Entry]) -> list[Change]:
        own = replace(change, by_git=False)
        if not self._blobs_of(change).isdisjoint(entry.blob for entry in history):
            return [change]
        if not (change.after and change.after.is_file):
            return [own]
        before, after = self._store.objects.contents([change.before, change.after])
        if b"\0" in after:
            return [own]
        versions = [
            *self._objects.contents(history[:_MOST_VERSIONS]),
            *self._store.objects.contents(self._earlier[change.name][:_MOST_VERSIONS]),
        ]
        versions = [text for text in versions if text != before and len(text) <= LARGEST_COPY]
        if _is_a_merge(before, after, versions):
            return [change]
        lines = set(after.splitlines())
        in_head = self._head.get(self._in_repository(change.name)) if self._head_moved else None
        first = next(self._objects.contents([in_head])) if in_head and in_head.is_file else before
        closest = max([first, before, *versions], key=lambda text: len(lines.intersection(text.splitlines())))
        if closest == before or closest.startswith(b"version https://git-lfs"):
            return [own]
        if b"\r\n" in after and b"\r\n" not in closest:
            closest = closest.replace(b"\n", b"\r\n")
        brought = Entry(change.after.mode, self._store.keep(closest))
        return [replace(change, after=brought), replace(own, before=brought)]

    def _history(self, names: set[str]) -> dict[str, list[Entry]]:
        """Each file's versions in the commits that others made, the latest first."""
        found: dict[str, list[Entry]] = defaultdict(list)
        paths = "".join(f"{self._in_repository(name)}\n" for name in names if "\n" not in name)
        log = ["--literal-pathspecs", "log", "--format=%x00%x00%H", f"--max-count={_MOST_COMMITS}", "-m", "--root"]
        log += [*RAW, "--no-show-signature", "--ignore-missing", "--branches", "--remotes", "--tags", "HEAD"]
        listed = self._repository.ask(*log, *self._tips, "--stdin", stdin=f"--\n{paths}") if paths else ""
        for commit, diff in re.findall(r"\0\0(\w+)\0\n((?::[^\0]+\0[^\0]+\0)+)", listed):
            for change in changes_in(diff, self._prefix):
                if change.after and commit not in self._made:
                    found[change.name].append(change.after)
        return found

    def _in_repository(self, name: str) -> str:
        return f"{self._store.root}/{name}".removeprefix(f"{self._repository.root}/")

    def _in_index(self, name: str) -> tuple[str, bool]:
        """The file's blob in the index, and whether the file is as git last saw it."""
        blob, stamp = self._index.get(self._in_repository(name), ("", ()))
        with suppress(OSError):
            status = (self._store.root / name).lstat()
            seconds, nanoseconds = divmod(status.st_mtime_ns, 10**9)
            return blob, stamp in [(seconds, fraction, status.st_size % 2**32) for fraction in (nanoseconds, 0)]
        return blob, False

    @cached_property
    def _index(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        rows = _INDEX_ENTRY.findall(self._repository.ask("ls-files", "--stage", "--debug", "-z"))
        return {name: (blob, tuple(map(int, stamp))) for blob, name, *stamp in rows}

    @cached_property
    def _objects(self) -> Objects:
        return objects_in(self._repository)

    @cached_property
    def _head(self) -> dict[str, Entry]:
        """The files of the latest commit under HEAD that the agent didn't make."""
        latest = self._repository.ask("rev-list", "--first-parent", f"--max-count={len(self._made) + 1}", "HEAD")
        others = [commit for commit in latest.split() if commit not in self._made]
        return self._objects.listing(others[0]) if others else {}


RAW = ("--raw", "-r", "-z", "--no-abbrev", "--no-renames")


def objects_in(repository: Repository) -> Objects:
    return Objects(repository.folders[-1], repository.program)


def changes_in(raw_diff: str, folder: str) -> Iterator[Change]:
    """The changes to files in one of git's `RAW` diffs, with paths relative to a folder of the repository."""
    for old_mode, new_mode, old, new, path in _RAW_DIFF.findall(raw_diff):
        before, after = (
            Entry(int(mode, 8), blob) if mode not in ("000000", "160000") else None
            for mode, blob in ((old_mode, old), (new_mode, new))
        )
        if before or after:
            yield Change.of(os.path.relpath(path, folder), before, after)


def _is_a_merge(before: bytes, after: bytes, versions: Iterable[bytes]) -> bool:
    """Whether the text has no line of its own, and lacks none that it shares with the version that was merged in."""
    old, new = set(before.splitlines()), set(after.splitlines())
    others = [lines for text in versions if (lines := set(text.splitlines()))]
    has_nothing_new = all(map(_CONFLICT_MARKER.match, new.difference(old, *others)))
    return bool(new) and has_nothing_new and any(old & other <= new for other in others)
