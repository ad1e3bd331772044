"""Checkpoints: copies of the workspace in a git directory of Sprag's own, and a record of what each call changed.

The events go to the top run, so that its diff and its undo cover its children.
"""

import asyncio
import marshal
import os
import sqlite3
import stat
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import cast

from pydantic import TypeAdapter

from sprag.core.effects import Change, Entry, merged
from sprag.core.events import CheckpointTaken, Event, FilesChanged
from sprag.core.messages import Call
from sprag.core.run import Run, View
from sprag.errors import RunBusy
from sprag.util.git import Repository
from sprag.util.paths import locked, private_folder, state_folder, workspace_state
from sprag.util.programs import trusted_program
from sprag.util.text import short_hash, some
from sprag.workspace.objects import Import, Objects
from sprag.workspace.tree import LARGEST_COPY, Scanner, Stamp, Tree, advance, born_before, read_entry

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
    return workspace_state(root) / f"checkpoints-{FORMAT}"


def objects_of(root: Path) -> Objects:
    """A workspace's checkpoints for reading, which needs neither the workspace nor its lock."""
    return Objects(store_folder(root) / "git", trusted_program("git", root))


def run_ref(run_id: str) -> str:
    return f"refs/runs/{short_hash(run_id)}"


def hold_workspace(root: Path, held: ExitStack) -> None:
    """Lock this folder for writing. Shared locks on those above it keep out a run in any of them."""
    locks = private_folder(state_folder() / "locks")
    try:
        for folder in (root, *root.parents):
            held.enter_context(locked(locks / short_hash(folder), shared=folder != root))
    except BlockingIOError:
        held.close()
        raise RunBusy(f"The workspace {root} is busy: another run is writing to it. Wait, or use --branch.") from None


class CheckpointStore:
    """One workspace's checkpoints. Its methods block, so call them in a thread.

    `seen.db` remembers the last checkpoint, and which run's call is under way, so that a crash loses neither.
    """

    def __init__(
        self, root: Path, run_id: str, repository: Repository, notice: Callable[[Sequence[str]], None]
    ) -> None:
        self.root = root
        self.folder = store_folder(root)
        self.objects = Objects(self.folder / "git", repository.program)
        self._run_id = run_id
        self.repository = repository
        self._notice = notice
        self._scanner = Scanner(root, self._is_left_out)
        self._held = ExitStack()
        self._mutex = threading.Lock()
        self._stamps: dict[str, Stamp] = {}
        self._entries: Tree = {}
        self._skipped: set[str] = set()
        self._has_ref: bool | None = None

    def close(self) -> None:
        with self._mutex:
            self._held.close()

    @cached_property
    def _db(self) -> sqlite3.Connection:
        hold_workspace(self.root, self._held)
        private_folder(self.folder)
        self.objects.git.run("init", "--quiet", "--bare", "--template=", "--object-format=sha1")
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
        """From now on, copy these files even if they lie in a folder that is left out."""
        self._scanner.pinned.update(names)

    def begin(self, token: str) -> tuple[str, tuple[str, ...], list[str]]:
        """Take a checkpoint. Return its tree, the user's commits the first time, and what is too big to copy."""
        with self._mutex, self._db:
            first = self._has_ref is None
            self._snapshot(commit_anyway=first)
            self._set("under way", f"{token} {self._run_id}")
            self._set("begun", str(time.time_ns()))
            self.beat()
            too_big = set(self._scanner.oversized)
            if first:
                too_big |= {name for name, entry in self._entries.items() if entry.skipped and not entry.is_folder}
            return self._fact("tree"), self.repository.tips() if first else (), sorted(too_big)

    def end(self, token: str) -> list[Change]:
        """What has changed since `begin`, even if a crash came between."""
        with self._mutex, self._db:
            if self._fact("under way"):
                self._snapshot(commit_anyway=False)
            found_for, _, text = self._fact(f"changes {self._run_id}").partition(" ")
            return _changes.validate_json(text) if found_for == token else []

    def beat(self) -> None:
        """Mark this process as alive, so that what changes after a crash isn't taken for the agent's work."""
        (self.folder / "alive").touch()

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
                entry, data = read_entry(self.root / name, mode)
                known = self._entries.get(name)
                if not (known and known.blob == entry.blob):
                    stream.blob(data)
                return entry
        return Entry(mode, skipped=f"{size} {changed}")

    def _remember(
        self, suspects: Sequence[str], stamps: dict[str, Stamp], changes: Sequence[Change], began: int
    ) -> None:
        advance(self._entries, changes)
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
        if self.repository.tracks([self.root / name]):
            return False
        if not only_if_ignored:
            return True
        if self.repository.folders:
            return bool(self.repository.ask("check-ignore", "--", f"{self.root / name}/"))
        check = ["-C", str(self.root), f"--work-tree={self.root}", "check-ignore", "--no-index", "--", f"{name}/"]
        return bool(self.objects.git.ask(*check))


def _is_real(change: Change) -> bool:
    """Whether anything changed. A folder that is skipped now and wasn't before, or the reverse, has not."""
    before, after = change.before, change.after
    return not (before and after and before.is_folder and before.mode == after.mode)


def store_of(run: Run) -> CheckpointStore:
    return cast(CheckpointStore, run.files.checkpoints)


class _Latest(View):
    """The checkpoint that is open, if any, and the changes of the latest call."""

    sees = (CheckpointTaken, FilesChanged)

    def __init__(self) -> None:
        self.open: CheckpointTaken | None = None
        self.call_key: str | None = None
        self.changes: list[Change] = []

    def apply(self, event: Event) -> None:
        if isinstance(event, CheckpointTaken):
            self.open = event
            if event.call_key != self.call_key:
                self.call_key, self.changes = event.call_key, []
        elif isinstance(event, FilesChanged):
            self.open = None
            self.changes += event.changes


@asynccontextmanager
async def checkpoint(run: Run, call: Call | None, cause: str) -> AsyncIterator[None]:
    """Take a checkpoint before and after the block. What changes inside is the agent's."""
    top = run.top
    if top.view(_Latest).open:
        yield
        return
    store, call_key = store_of(run), run.call_key(call) if call else None
    token, step = f"{top.seq}", top.summary.steps
    tree, commits, too_big = await asyncio.to_thread(store.begin, token)
    top.record(CheckpointTaken(token=token, tree=tree, commits=commits, step=step, call_key=call_key, cause=cause))
    if too_big:
        top.notify(f"Too big for checkpoints, so undo can't bring them back: {some(too_big)}")
    beating = asyncio.create_task(_beat(run))
    try:
        yield
    finally:
        beating.cancel()
        await close_checkpoint(run)


async def _beat(run: Run) -> None:
    while True:
        await asyncio.sleep(1)
        store_of(run).beat()


async def close_checkpoint(run: Run) -> None:
    """Close the open checkpoint, if there is one. After a crash, this finds what the interrupted call changed."""
    top = run.top
    if (opened := top.view(_Latest).open) is None:
        return
    changes = await asyncio.to_thread(store_of(run).end, opened.token)
    top.record(FilesChanged(changes=tuple(changes), step=opened.step, call_key=opened.call_key, cause=opened.cause))
    if lost := [change.path for change in changes if change.before and change.before.skipped]:
        top.notify(
            f"Step {opened.step} changed or deleted {some(lost)}, and that can't be undone. Checkpoints leave out "
            f"repositories, dependency and build folders, and files over {LARGEST_COPY // 1_000_000} MB."
        )


def changes_by(run: Run, call: Call) -> list[Change]:
    """The net changes of the call that is being answered, with those of its hooks."""
    latest = run.top.view(_Latest)
    return merged(latest.changes) if latest.call_key == run.call_key(call) else []
