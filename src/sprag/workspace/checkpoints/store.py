"""One workspace's checkpoints: what it held when last seen, and what has changed since."""

import marshal
import os
import sqlite3
import stat
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from pydantic import TypeAdapter

from sprag.core import state
from sprag.core.errors import RunBusy
from sprag.core.files import LARGEST_COPY, Change, Contents, Entry, Snapshot
from sprag.workspace.checkpoints.objects import Import, Objects, blob_id
from sprag.workspace.checkpoints.restore import conflicts, restore
from sprag.workspace.checkpoints.scan import Scanner, Stamp, born_before
from sprag.workspace.repository import Repository

FORMAT = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS seen (path BLOB PRIMARY KEY, data BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
"""
_UNSURE: Stamp = (0, 0, 0, 0)
_GRACE_NS = 3_000_000_000
_changes = TypeAdapter(list[Change])


def store_folder(root: Path) -> Path:
    return state.home() / "workspaces" / state.key(root) / f"checkpoints-{FORMAT}"


def run_ref(run_id: str) -> str:
    return f"refs/runs/{state.key(run_id)}"


def hold_workspace(root: Path, held: ExitStack) -> None:
    """Be the one writer of this folder. Shared locks on those above it keep out a run in any of them."""
    locks = state.private_folder(state.home() / "locks")
    try:
        for folder in (root, *root.parents):
            held.enter_context(state.locked(locks / state.key(folder), shared=folder != root))
    except BlockingIOError:
        held.close()
        raise RunBusy(f"The workspace {root} is busy: another run is writing to it. Wait, or use --branch.") from None


class CheckpointStore:
    """`seen.db` remembers the last checkpoint, and which run's call is under way, so that a crash loses neither."""

    def __init__(
        self, root: Path, run_id: str, repository: Repository, notice: Callable[[Sequence[str]], None]
    ) -> None:
        self.root = root
        self.folder = store_folder(root)
        self.objects = Objects(self.folder / "git", root)
        self._run_id = run_id
        self._repository = repository
        self._notice = notice
        self._scanner = Scanner(root, self._is_left_out)
        self._held = ExitStack()
        self._mutex = threading.Lock()
        self._stamps: dict[str, Stamp] = {}
        self._entries: dict[str, Entry] = {}
        self._skipped: set[str] = set()
        self._has_ref: bool | None = None

    def close(self) -> None:
        with self._mutex:
            self._held.close()

    @cached_property
    def _db(self) -> sqlite3.Connection:
        hold_workspace(self.root, self._held)
        state.private_folder(self.folder)
        self.objects.git("init", "--quiet", "--bare", "--template=", "--object-format=sha1")
        # Left by a kill. Nobody else can hold it, since we hold the workspace.
        (self.objects.folder / f"{run_ref(self._run_id)}.lock").unlink(missing_ok=True)
        db = sqlite3.connect(self.folder / "seen.db", check_same_thread=False)
        self._held.callback(db.close)
        db.executescript(_SCHEMA)
        tree = db.execute("SELECT value FROM facts WHERE name = 'tree'").fetchone()
        if tree and tree[0] and not self.objects.has(tree[0]):
            db.executescript("DELETE FROM seen; DELETE FROM facts;")
        for path, data in db.execute("SELECT path, data FROM seen"):
            self._stamps[name := os.fsdecode(path)], fields = marshal.loads(data)
            self._entries[name] = Entry(*fields)
        self._skipped = {name for name, entry in self._entries.items() if entry.skipped and entry.is_folder}
        return db

    def _fact(self, name: str) -> str:
        row = self._db.execute("SELECT value FROM facts WHERE name = ?", [name]).fetchone()
        return str(row[0]) if row else ""

    def _set(self, name: str, value: str) -> None:
        self._db.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", [name, value])

    def pin(self, names: Iterable[str]) -> None:
        self._scanner.pinned.update(names)

    def begin(self, token: str) -> Snapshot:
        with self._mutex, self._db:
            first = self._has_ref is None
            self._snapshot(commit_anyway=first)
            self._set("under way", f"{token} {self._run_id}")
            self._set("begun", str(time.time_ns()))
            self.beat()
            big = (
                [name for name, entry in self._entries.items() if entry.skipped and not entry.is_folder]
                if first
                else []
            )
            commits = self._repository.tips() if first else ()
            return Snapshot(self._fact("tree"), sorted({*big, *self._scanner.oversized}), commits)

    def was_committed(self, commits: Sequence[str], path: str, line: str) -> bool:
        return self._repository.ever_had(commits, self.root / path, line)

    def end(self, token: str) -> list[Change]:
        with self._mutex, self._db:
            if self._fact("under way"):
                self._snapshot(commit_anyway=False)
            found_for, _, text = self._fact(f"changes {self._run_id}").partition(" ")
            return _changes.validate_json(text) if found_for == token else []

    def beat(self) -> None:
        (self.folder / "alive").touch()

    def conflicts(self, changes: Sequence[Change]) -> list[str]:
        return conflicts(changes, self._entries)

    def apply(self, changes: Sequence[Change], source: Contents | None = None) -> None:
        needed = [change for change in changes if self._entries.get(change.name) != change.after]
        restore(self.root, needed, source or self.objects)

    def contents(self, entries: Sequence[Entry | None]) -> list[bytes]:
        return self.objects.contents(entries)

    def _snapshot(self, *, commit_anyway: bool) -> None:
        under_way, after_a_crash = self._fact("under way"), self._has_ref is None
        began = time.time_ns()
        stamps, skipped = self._scanner.scan(self._stamps)
        known = self._stamps
        suspects = [] if stamps == known else [name for name, stamp in stamps.items() if known.get(name) != stamp]
        suspects = sorted({*suspects, *(known.keys() - stamps.keys()), *(skipped ^ self._skipped)} - {""})
        changes = self._commit(suspects, stamps, skipped) if suspects or commit_anyway else []

        if under_way:
            own = self._made_by_the_call(changes, stamps, skipped, after_a_crash)
            token, _, run_id = under_way.partition(" ")
            self._set(f"changes {run_id}", f"{token} {_changes.dump_json(own).decode()}")
            self._set("under way", "")
        self._remember(suspects, stamps, changes, began)
        self._skipped = skipped
        self._notice([] if after_a_crash else suspects)

    def _made_by_the_call(
        self, changes: Sequence[Change], stamps: dict[str, Stamp], skipped: set[str], after_a_crash: bool
    ) -> list[Change]:
        # Inside a folder that is skipped on one side, nothing is known to have changed.
        unseen = tuple(f"{folder}/" for folder in skipped | self._skipped)
        own = [c for c in changes if _is_real(c) and (c.name in self._scanner.pinned or not c.name.startswith(unseen))]
        if after_a_crash:
            died = (self.folder / "alive").stat().st_mtime_ns + _GRACE_NS
            own = [change for change in own if stamps.get(change.name, _UNSURE)[2] <= died]
        if not any(os.path.basename(folder) != ".git" for folder in self._skipped):
            return own
        copied = {change.before.blob for change in own if change.before}
        arrived = [
            change.name for change in own if change.after and change.after.is_file and change.after.blob not in copied
        ]
        moved = born_before(self.root, arrived, int(self._fact("begun")))
        return [replace(change, moved_in=True) if change.name in moved else change for change in own]

    def _commit(self, suspects: Sequence[str], stamps: dict[str, Stamp], skipped: set[str]) -> list[Change]:
        ref = run_ref(self._run_id)
        has_ref = self.objects.has(ref) if self._has_ref is None else self._has_ref
        with self.objects.importing() as stream:
            changes = []
            for name in suspects:
                entry = self._entry(name, stamps[name], name in skipped, stream) if name in stamps else None
                if entry != self._entries.get(name):
                    changes.append(Change.of(name, self._entries.get(name), entry))
            tree = stream.commit(ref, has_ref, self._fact("tree"), changes)
        self._has_ref = True
        self._set("tree", tree)
        return changes

    def _entry(self, name: str, stamp: Stamp, skipped: bool, stream: Import) -> Entry:
        mode, size, changed, _ = stamp
        if stat.S_ISDIR(mode):
            return Entry(mode, skipped="folder" if skipped else "")
        if size <= LARGEST_COPY and name not in self._scanner.oversized:
            with suppress(PermissionError, FileNotFoundError):
                path = self.root / name
                data = os.fsencode(os.readlink(path)) if stat.S_ISLNK(mode) else path.read_bytes()
                entry, known = Entry(mode, blob_id(data)), self._entries.get(name)
                if not (known and known.blob == entry.blob):
                    stream.blob(data)
                return entry
        return Entry(mode, skipped=f"{size} {changed}")

    def _remember(
        self, suspects: Sequence[str], stamps: dict[str, Stamp], changes: Sequence[Change], began: int
    ) -> None:
        for change in changes:
            if change.after:
                self._entries[change.name] = change.after
            else:
                del self._entries[change.name]
        for name in suspects:
            if name not in stamps:
                self._db.execute("DELETE FROM seen WHERE path = ?", [os.fsencode(name)])
                continue
            # A file written again within the clock's tick keeps its stamp, so a fresh one is read again next time.
            changed = stamps[name][2]
            if changed > began - (20_000_000 if changed % 1_000_000_000 else 2_000_000_000):
                stamps[name] = _UNSURE
            entry = self._entries[name]
            data = marshal.dumps((stamps[name], (entry.mode, entry.blob, entry.skipped)), 2)
            self._db.execute("INSERT OR REPLACE INTO seen VALUES (?, ?)", [os.fsencode(name), data])
        self._stamps = stamps

    def _is_left_out(self, name: str, only_if_ignored: bool) -> bool:
        if self._repository.tracks([self.root / name]):
            return False
        if not only_if_ignored:
            return True
        if self._repository.folders:
            return bool(self._repository.ask("check-ignore", "--", f"{self.root / name}/"))
        check = ["-C", str(self.root), f"--work-tree={self.root}", "check-ignore", "--no-index", "--", f"{name}/"]
        return self.objects.git(*check).returncode == 0


def _is_real(change: Change) -> bool:
    """A folder that is skipped now and wasn't before, or the other way round, has not itself changed."""
    before, after = change.before, change.after
    return not (before and after and before.is_folder and before.mode == after.mode)
